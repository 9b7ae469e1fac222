"""One seed's story: faults and operators' orders at random, with the rules checked at each step, and then calm."""

import contextlib
import logging
import random
import sys
import time
import traceback

from gpud.config import Coordinator
from gpud.control.coordinators.announcer import Announcer
from gpud.control.models.catalog import Catalog
from gpud.control.rebalancer import Rebalancer
from gpud.errors import Conflict, GpudError, Invalid, NotFound, Unauthorized, Unavailable
from gpud.protocol.records import ModelChange, WorkerChange
from tests.support.coordinator import Motor, Wire
from tests.support.machine import MB
from tests.support.referee import Referee
from tests.support.simulation import Pool

log = logging.getLogger(__name__)

TIMERS = {"missed_heartbeats": 2, "grace_seconds": 2, "settle_seconds": 3, "heal_seconds": 5, "drain_seconds": 3}
"""Short, so that a brief story outlasts each."""
DEEDS, PATIENCE = 24, 200
MISHAPS = ("is lost", "reply is lost", "is late")


class Storm(Pool):
    def __init__(self, seed):
        self.uneven = seed % 4 == 2
        """Whether its models' experts differ in size by layer, and some models have none."""
        self.chance = chance = random.Random(seed)
        self.orders = ORDERS if seed % 2 else ORDERS + CHANGES
        self.loss, self.disk_full, self.motor = chance.choice([0, 0.1, 0.25]), False, Motor(chance.randint(1, 3))
        self.wire = Wire.of(Coordinator(url="router.invalid", generation=self.motor.generation, model="m"))
        self.wire.connect(self.motor, self._fate)
        super().__init__(tick=1, require_token=True, **TIMERS)
        self.referee = Referee(self)

    def assemble(self, store):
        super().assemble(store)
        self.rebalancer, self.catalog = Rebalancer(self.state, self.traffic), Catalog(self.state)
        self.announcer = Announcer(self.wire, self.store, self.state.clock)
        self.late = []
        """Calls on their way to this process of the controller, and its own probes."""

    def play(self):
        chance = self.chance
        for _ in range(chance.randint(2, 5)):
            self._join()
        self._deploy("m")
        self.run(4)
        for deed in chance.choices(self.choose_deeds(), k=DEEDS):
            machine, model = chance.choice([*self.machines.values()]), chance.choice(["m", "m", "n", "o"])
            log.info("at %g s: %s (%s, %s)", self.now, deed.__name__, machine.name, model)
            with contextlib.suppress(Conflict, Invalid, NotFound, Unauthorized, Unavailable):
                deed(self, machine, model)
            self.run(chance.choice([0, 1, 1, 1, 2, 5]))

        log.info("at %g s: the faults stop", self.now)
        self.mend()
        self._settle()
        if any(self.model(row.name).state not in ("ready", "stopped") for row in self.store.models):
            log.info("at %g s: there is room for everything", self.now)
            for _ in range(3):
                self.join(200, rack="a").speed = 50
            self._settle()
        for model in map(self.model, self.store.models.by_name):
            assert model.state in ("ready", "stopped"), (
                f"{model.name} fits, but is {model.state}: {model.state_message}"
            )

    def choose_deeds(self):
        """Each story has its own few kinds, so that those meet each other often."""
        chance = self.chance
        return chance.sample(self.orders, chance.randint(3, 8)) + chance.sample(FAULTS, chance.randint(0, 7))

    def mend(self):
        self.loss = 0
        self.fill_disk(False)
        mend_all(self, None, None)
        while self.late or self.wire.late:
            self._deliver()

    def close(self):
        self.store.close()

    def fill_disk(self, full):
        self.disk_full = full
        self.store.db.execute(f"PRAGMA query_only = {full}")

    def turn(self, machine):
        """Following and reporting are two threads, and either can lag."""
        if self.chance.random() >= self.loss / 2:
            machine.follow()
        if self.chance.random() >= self.loss / 2:
            machine.sync(self._unreliable if machine.connected else _refuse)

    def submit(self, job, *arguments):
        if self._fate() == "arrives":
            job(*arguments)
        else:
            self.late.append((job, arguments))

    def decide(self):
        while (self.late or self.wire.late) and self.chance.random() < 0.4:
            self._deliver()
        self.fleet.probe()
        self.fleet.check_heartbeats()
        with contextlib.suppress(Unavailable):
            self.scheduler.clean()
        with contextlib.suppress(Unavailable):
            if self.now % self.settings.settle_seconds == 0:
                self.rebalancer.watch()
        self.cannot_store = self.reconcile().failure is not None or self.disk_full
        self.announcer.observe(self.state.world(), self.state.notes())
        self.announcer.probe()
        self.announcer.send()
        self.referee.check_step()

    def _settle(self):
        """Until nothing is amiss, and nothing has moved for longer than a worker takes to count as settled."""
        still, before = 0, None
        for _ in range(PATIENCE):
            self.run(1)
            now = self.targets.current, self.referee.position
            still, before = still + 1 if now == before else 0, now
            if still > self.settings.settle_seconds and not self.referee.complaint():
                return
        raise AssertionError(f"it does not settle: {self.referee.complaint() or 'things keep moving'}")

    def _fate(self):
        return self.chance.choice(MISHAPS) if self.chance.random() < self.loss else "arrives"

    def _unreliable(self, method, *arguments):
        if (fate := self._fate()) == "is late":
            self.late.append((self.call, (method, *arguments)))
        elif fate != "is lost":
            reply = self.call(method, *arguments)
        return reply if fate == "arrives" else _refuse()

    def _deliver(self):
        number = self.chance.randrange(len(self.late) + len(self.wire.late))
        if number >= len(self.late):
            self.motor.refresh(self.wire.late.pop(number - len(self.late)))
        else:
            job, arguments = self.late.pop(number)
            with contextlib.suppress(GpudError):
                job(*arguments)

    def _join(self):
        pick = self.chance.choice
        machine = self.join(self.chance.randint(3, 30), pick([0, 0, 6, 12]), pick([1, 1, 2]), rack=pick("aab"))
        machine.speed = pick([3, 8, 50])

    def _deploy(self, name):
        pick = self.chance.choice
        backend = pick(["builtin"] * 3 + ["experts", "vllm"])
        fields = {"replicas": pick([1, 1, 2]), "worker_selector": pick([{}, {}, {}, {"rack": "a"}])}
        fields["expert_copies"] = 1 if backend == "vllm" else pick([1, 2])
        layers = 2
        if self.uneven and backend != "vllm":
            layers = pick([0, 2, 3, 3] if backend == "builtin" else [2, 3])
            fields["sizes"] = tuple(pick([400_000, 700_000, MB, 2_200_000]) for _ in range(layers))
        self.deploy(name, layers * self.chance.randint(1, 10), layers=layers, backend=backend, **fields)


def _refuse(*_):
    raise Unavailable("timed out")


def toggle(trait):
    def deed(_storm, machine, _model):
        setattr(machine, trait, not getattr(machine, trait))

    deed.__name__ = f"toggle {trait}"
    return deed


def join(storm, _machine, _model):
    if len(storm.machines) < 6:
        storm._join()


def deploy(storm, _machine, model):
    storm._deploy(model)


def redeploy(storm, _machine, model):
    storm.catalog.remove(model)
    storm._deploy(model)


def scale(storm, _machine, model):
    storm.catalog.change(model, ModelChange(replicas=storm.chance.randint(0, 3)))


def change_copies(storm, _machine, model):
    storm.catalog.change(model, ModelChange(expert_copies=storm.chance.randint(1, 3)))


def resize(storm, _machine, model):
    storm.catalog.change(model, ModelChange(kv_cache_bytes=storm.chance.choice([1, 2, 5, 10]) * MB))


def select(storm, _machine, model):
    storm.catalog.change(model, ModelChange(worker_selector=storm.chance.choice([{}, {"rack": "a"}])))


def delete_instance(storm, _machine, _model):
    if instances := storm.store.instances.listed():
        storm.catalog.delete_instance(storm.chance.choice(instances).name)


def relabel(storm, machine, _model):
    storm.maintenance.change(machine.name, WorkerChange(labels={"rack": storm.chance.choice("ab")}))


def drain(storm, machine, _model):
    storm.maintenance.drain(machine.name, False)


def hold(storm, machine, _model):
    storm.maintenance.change(machine.name, WorkerChange(maintenance=True))


def resume_all(storm, _machine, _model):
    for worker in storm.store.workers:
        storm.maintenance.change(worker.name, WorkerChange(maintenance=False))


def delete_worker(storm, machine, _model):
    storm.maintenance.delete(machine.name)


def rebalance(storm, _machine, model):
    storm.rebalancer.rebalance(model, False)


def traffic(storm, machine, model):
    row = storm.store.models.named(model)
    experts = range(row.pinned.footprint.experts)
    machine.tokens = {row.id: {number: int(40 * storm.chance.paretovariate(1)) for number in experts}}


def restart_controller(storm, _machine, _model):
    storm.fill_disk(False)
    storm.restart()


def stall_controller(storm, _machine, _model):
    storm.now += 40


def fill_or_free_disk(storm, _machine, _model):
    storm.fill_disk(not storm.disk_full)


def restart_coordinator(storm, _machine, _model):
    storm.motor.restart()


def crash(storm, machine, _model):
    machine.power(False)
    storm.chance.choice([*storm.machines.values()]).suspects = [machine.id]


def stop(storm, machine, _model):
    if machine.id % 2:  # it has requests to finish
        machine.stopping = True
        storm.run(3)
    with contextlib.suppress(GpudError):
        storm.goodbye(machine)


def reboot(_storm, machine, _model):
    machine.power(True)


def reboot_with_other_hardware(storm, machine, _model):
    machine.budgets["cpu"], machine.broken = storm.chance.randint(3, 30) * MB, storm.chance.choice([(), ("cuda:0",)])
    machine.power(True)


def cut_off_most(storm, spared, _model):
    for machine in storm.machines.values():
        machine.connected = machine is spared


def sever(storm, machine, _model):
    other = storm.chance.choice([*storm.machines.values()])
    machine.severed, other.severed = (other.id,), (machine.id,)


def mend_all(storm, _machine, _model):
    for machine in storm.machines.values():
        machine.mend()
        if not machine.on:
            machine.power(True)


ORDERS = [join, deploy, deploy, redeploy, scale, change_copies, relabel, drain, drain, hold, resume_all, resume_all]
ORDERS += [delete_worker, rebalance, traffic, traffic, toggle("busy")]
CHANGES = [resize, resize, resize, select, delete_instance, delete_instance, redeploy, toggle("busy")]
"""Further orders, in the stories with even seeds."""
FAULTS = [restart_controller, stall_controller, fill_or_free_disk, restart_coordinator, crash, stop, reboot]
FAULTS += [reboot_with_other_hardware, toggle("frozen"), toggle("connected"), cut_off_most, toggle("reachable")]
FAULTS += [toggle("loads_fail"), toggle("starts_fail"), sever, restart_controller, mend_all, mend_all]


def has_several_controllers(seed):
    return seed % 25 == 5


def play(seed):
    from tests.support.succession import Succession  # which builds on this module

    storm = Succession(seed) if has_several_controllers(seed) else Storm(seed)
    try:
        storm.play()
    except Exception as error:
        cause = traceback.format_exception_only(error)[0].splitlines()[0]
        raise AssertionError(f"seed {seed}, at {storm.now:g} s: {cause}. Replay it: scripts/simulate {seed}") from error
    finally:
        storm.close()


def main(first, last=None):
    """One seed tells its story. Of a range, only the failures are told."""
    if last is None:
        logging.basicConfig(level=logging.INFO, format="%(message)s", stream=sys.stdout)
        return play(first)
    logging.disable()
    passed = 0
    for played, seed in enumerate(range(first, last + 1), 1):
        try:
            play(seed)
            passed += 1
        except AssertionError as error:
            print(error, flush=True)
        if played % 250 == 0 or seed == last:
            print(f"{passed} of {played} seeds passed, in {time.process_time():.0f} s of CPU time", flush=True)
    return int(passed <= last - first)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
