"""The soak: rounds of random faults on a cluster under load, and then the verdict."""

import contextlib
import itertools
import sqlite3
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from random import Random
from urllib.parse import urlsplit

from tests.soak import usage
from tests.soak.clients import Abuser, Asker, Journal, Reader, Writer
from tests.soak.rounds import CONTROLLERS, HEAL_SECONDS, Outage, excuse
from tests.support.cluster import ALL, HEAD, MODEL, WHOLE
from tests.support.controllers import SharedPool
from tests.support.daemons import wait_for

ROOMS = {"w1": HEAD, "w2": HEAD, "w3": WHOLE, "w4": ALL, "w5": ALL}
LONGEST_OUTAGE, GRACE_SECONDS, CALM_SECONDS = 12, 3, 2
BURST = 4
VICTIMS = ("the leader", "a worker", "a member of etcd", "a worker", "the leader", "the standby", "a worker")


class Soak:
    def __init__(self, daemons, etcd, motor, seed):
        self._daemons, self._etcd, self._motor, self._seed = daemons, etcd, motor, seed
        self._random, self._stopped = Random(seed), threading.Event()
        self._outages, self._problems, self._journal = [], [], Journal()
        shared = {"require_token": True, "heal_seconds": HEAL_SECONDS, "cpu_threads": 1, "max_loads": 4}
        shared["env"] = usage.ALLOCATOR
        launcher = (sys.executable, "-m", "gpud")
        self._pool = pool = SharedPool(
            daemons,
            etcd,
            "--coordinator",
            motor.url,
            launcher=launcher,
            names=CONTROLLERS,
            grace_seconds=GRACE_SECONDS,
            **shared,
        )
        pool.join(**{name: room | shared for name, room in ROOMS.items()})
        self._asker = Asker(pool, motor, self._journal, self._random)
        self._writer, self._reader = Writer(pool, self._journal), Reader(pool, self._journal)
        self._abuser = Abuser(pool, self._journal)
        self._gauges = usage.Gauges(daemons.all)
        pool.deploy(replicas=2, expert_copies=2)

    def run(self, seconds):
        """Returns what went wrong."""
        self._settle()
        self._asker.learn()
        self._abuser.try_each()  # so that the usual memory includes its part
        self._gauges.sample()
        first_lives = {name: samples for (name, _), samples in self._gauges.lives.items()}
        with self._load():
            self._strike_for(seconds)
        self._check_requests()
        self._check_usage({name: usage.usual(first_lives, kind) for kind in (ROOMS, CONTROLLERS) for name in kind})
        self._check_stored()
        for daemon in self._daemons.all:
            self._problems += [f"the log of {daemon.name} has a traceback:\n{each}" for each in daemon.tracebacks]
        for what, count in sorted(self._journal.counts.items()):
            print(f"{count:9,} {what}")
        print(f"the slowest request took {self._journal.slowest:.1f} s")
        return self._problems

    @contextlib.contextmanager
    def _load(self):
        asker = self._asker
        pauses = {asker.through_any: 0.5, asker.through_coordinator: 0.8, asker.forward: 0.5}
        pauses |= {self._writer.write: 0.25, self._reader.read: 0.5, lambda _: self._gauges.sample(): 1}
        pauses[self._abuser.abuse] = 2
        with ThreadPoolExecutor(len(pauses) + 3 * BURST) as self._threads:
            for number, (step, pause) in enumerate(pauses.items()):
                self._threads.submit(self._watch, self._repeat, step, pause, Random(f"{self._seed} {number}"))
            try:
                yield
            finally:
                self._stopped.set()

    def _repeat(self, step, pause, random):
        while not self._stopped.wait(random.uniform(0, 2 * pause)):
            step(random)

    def _watch(self, work, *arguments):
        try:
            work(*arguments)
        except Exception:
            self._problems.append(traceback.format_exc())

    def _strike_for(self, seconds):
        """A leak shows only in a long life. So w1 is never ended, and no controller in the last two fifths."""
        random, began = self._random, time.monotonic()
        for number, role in enumerate(itertools.cycle(VICTIMS), 1):
            share = (time.monotonic() - began) / seconds
            if share >= 1 or self._problems:
                return
            victim = random.choice(self._in_role(role))
            is_spared = victim.name == "w1" or (victim.name in CONTROLLERS and share > 0.6)
            kind = "freeze" if is_spared else random.choice(("kill", "kill", "freeze", "freeze", "stop"))
            length = LONGEST_OUTAGE * random.random() ** 1.5
            print(f"{time.strftime('%T')} round {number}: {kind} {victim.name}, {role}, for {length:.1f} s", flush=True)
            if random.random() < 0.2:
                self._motor.restart()
                self._journal.count("restarts of the coordinator")
            self._begin_streams(number)
            self._strike(victim, kind, length)
            self._settle()
            self._journal.count(f"{kind}s of {role}")
            self._journal.count("rounds")

    def _in_role(self, role):
        leader = self._pool.leader()
        return {
            "the leader": [leader],
            "the standby": [controller for controller in self._pool.controllers.values() if controller is not leader],
            "a worker": list(self._pool.workers.values()),
            "a member of etcd": self._etcd.members,
        }[role]

    def _begin_streams(self, round_number):
        """A burst, at several entrances and on both replicas, for the strike to fall into."""
        self._asker.streaming.clear()
        for number in range(BURST):
            self._threads.submit(self._watch, self._asker.through_any, Random(f"{self._seed} {round_number} {number}"))
        self._asker.streaming.wait(2)

    def _strike(self, victim, kind, length):
        with self._journal.entrances.without(victim) if kind == "stop" else contextlib.nullcontext():
            self._outages.append(outage := Outage(victim.name, kind, time.monotonic()))
            assert not getattr(victim, kind)(), f"{victim.name} did not stop cleanly"
            time.sleep(length)
            if kind == "freeze":
                victim.thaw()
            elif victim in self._etcd.members:
                self._etcd.wait_ready(victim.launch())
            else:
                victim.start()
            outage.ended = time.monotonic()

    def _settle(self):
        """Until everything is served again, the coordinator agrees, and both have stayed so for a moment."""
        restless_at, flaw = time.monotonic(), ""

        def calm():
            nonlocal restless_at, flaw
            if flaw := self._flaw():
                restless_at = time.monotonic()
            return time.monotonic() - restless_at > CALM_SECONDS

        wait_for(calm, explain=lambda: f"the cluster does not settle: {flaw}", pause=0.4)

    def _flaw(self):
        pool = self._pool
        for daemon in self._daemons.all:
            assert daemon.process.poll() is None, f"{daemon.name} exited by itself"
        views = [controller.call("GET", "/api/v1/controllers") for controller in pool.controllers.values()]
        if any(
            view["etcd_error"] or sorted(c["state"] for c in view["items"]) != ["leader", "standby"] for view in views
        ):
            return f"the controllers see {views}"
        workers, model = pool.controller.items("workers"), pool.controller.record("models", MODEL)
        for record in (*workers, model):
            if record["state"] != "ready":
                return f"{record['name']} is {record['state']}: {record['state_message']}"
        assert all(d["used_bytes"] <= d["budget_bytes"] for worker in workers for d in worker["devices"])
        if any(len(set(names)) < 2 for names in pool.copies()):
            return f"the copies are {pool.copies()}"
        instances = pool.controller.items("instances")
        if [instance["state"] for instance in instances] != ["running"] * 2:
            return f"the instances are {instances}"
        ports = {i["id"]: str(urlsplit(pool.workers[i["worker"]].url).port) for i in instances}
        return "" if ports == self._motor.ports() else f"the coordinator has {self._motor.ports()}, not {ports}"

    def _check_requests(self):
        for failure in self._journal.failures:
            if cause := excuse(failure, self._outages):
                self._journal.count(f"requests failed because {cause}")
            else:
                when = time.strftime("%T", time.localtime(time.time() - time.monotonic() + failure.ended))
                self._problems.append(f"at {when}, a request failed with no excuse: {failure}")

    def _check_usage(self, usual):
        for (name, pid), samples in self._gauges.lives.items():
            early, late = usage.trend(samples)
            story = f"{name} ({pid}, {len(samples)} samples): early peak {early}, late floor {late}"
            if grown := usage.growth(samples, usual[name]):
                self._problems.append(f"{' and '.join(grown)} grew in {story}")
            elif any(daemon.process.pid == pid for daemon in self._daemons.all):
                print(story)

    def _check_stored(self):
        """After a power cut."""
        controllers = list(self._pool.controllers.values())
        for each in (*controllers, self._etcd):
            each.kill()
        self._etcd.start()
        for controller in [controller.launch() for controller in controllers]:
            controller.wait_ready()
        self._pool.leader()
        self._writer.check_all()
        self._reader.check_all(self._writer.created)
        for controller in controllers:
            assert controller.stop() == 0
            with contextlib.closing(sqlite3.connect(controller.folder / "gpud.db")) as db:
                assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
