"""A real controller with workers, and steady traffic whose every answer is checked."""

import contextlib
import sys
import threading
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from gpud.checkpoint.manifest import read_manifest
from gpud.control.placement.footprint import Sizing, measure
from tests.support.daemons import CHECKPOINTS, expected, wait_for

MODEL = "qwen3_moe"
CONTEXT = 128
GREEDY, FORWARD = expected(MODEL)["greedy"], expected(MODEL)["forward"]
_FOOTPRINT = measure(read_manifest(CHECKPOINTS / MODEL))
EXPERTS, EXPERT_BYTES = _FOOTPRINT.experts, _FOOTPRINT.largest_expert
INSTANCE_BYTES = Sizing(_FOOTPRINT, CONTEXT).instance_memory("cpu", CONTEXT).claim_bytes
assert INSTANCE_BYTES > (EXPERTS + 1) * EXPERT_BYTES, "a worker with room for the experts must take no instance"

# Workers with room for an instance alone, for all experts, or for both.
HEAD, ALL = {"instances": 1}, {"experts": EXPERTS + 1}
WHOLE = HEAD | ALL
# Both have quick heartbeats. With QUICK a lost worker is soon given up; PATIENT is for tests that lose none.
QUICK = {"heartbeat_seconds": 0.3, "missed_heartbeats": 10, "grace_seconds": 2}
PATIENT = QUICK | {"missed_heartbeats": 30, "grace_seconds": 600}
FAULTY = (sys.executable, str(Path(__file__).with_name("faulty.py")))


class Pool:
    def __init__(self, daemons, *arguments, launcher=FAULTY, **settings):
        self._daemons, self._launcher = daemons, launcher
        self.workers = {}
        self.controller = self._new("controller", "--no-worker", *arguments, **settings).start()

    def new_worker(self, name, *arguments, experts=0, instances=0, **settings):
        """With room for exactly so much. It fetches its weights from the controller."""
        budget = experts * EXPERT_BYTES + instances * INSTANCE_BYTES
        settings = {"devices": f"cpu={budget}", "local_weights": False} | settings
        return self._new(name, "--join", self.controller.url, *arguments, **settings)

    def join(self, *arguments, **rooms):
        """Starts workers side by side. Each keyword is a name, with the options of `new_worker`."""
        started = [self.new_worker(name, *arguments, **options).launch() for name, options in rooms.items()]
        for worker in started:
            self.workers[worker.name] = worker.wait_ready()
            self.controller.wait_state("workers", worker.name, "ready")
        return started

    def deploy(self, state="ready", source=MODEL, **fields):
        return self.controller.deploy(source, state, **{"name": MODEL, "max_context": CONTEXT} | fields)

    def wait_model(self, *states, saying=""):
        return self.controller.wait_state("models", MODEL, *states, saying=saying)

    def copies(self):
        """For each expert, the workers that have it loaded."""
        experts = self.controller.call("GET", f"/api/v1/models/{MODEL}/experts")["experts"]
        return [sorted(copy["worker"] for copy in e["copies"] if copy["state"] == "loaded") for e in experts]

    def holders(self):
        return sorted({worker for workers in self.copies() for worker in workers})

    def wait_copies(self, count, without=None):
        def settled():
            return all(len(set(names)) == len(names) == count and without not in names for names in self.copies())

        wait_for(settled, explain=lambda: f"{self.copies()}\n{self.controller.log}")

    def wait_beats(self, worker, count):
        """The worker also answers scrapes all the while."""
        seen = set()

        def enough():
            seen.add(self.controller.record("workers", worker.name)["heartbeat_at"])
            assert worker.get("/metrics").ok
            return len(seen) > count

        wait_for(enough)

    def instances(self):
        return {record["id"]: record["worker"] for record in self.controller.items("instances")}

    def _new(self, name, *arguments, env=None, **settings):
        faults = self._daemons.folder / f"{name}.faults"
        faults.mkdir(exist_ok=True)
        options = {"launcher": self._launcher, "env": {"FAULTS": str(faults), **(env or {})}}
        return self._daemons.new(name, *arguments, **options | settings)


class GuardedPool(Pool):
    """With tokens on. Its workers join with the join token, and every daemon is called with the admin's."""

    def __init__(self, daemons, *arguments, **settings):
        super().__init__(daemons, *arguments, require_token=True, **settings)
        self.controller.token = (self.controller.folder / "admin.token").read_text().strip()

    def new_worker(self, name, *arguments, **options):
        worker = super().new_worker(name, "--token-file", self.controller.folder / "join.token", *arguments, **options)
        worker.token = self.controller.token
        return worker


@contextlib.contextmanager
def fault(daemon, name):
    """See faulty.py."""
    (path := Path(daemon.env["FAULTS"]) / name).touch()
    try:
        yield
    finally:
        path.unlink()


def allow_steps(daemon, count):
    """Under the fault `steps-counted`."""
    for number in range(count):
        (Path(daemon.env["FAULTS"]) / f"step-{number}").touch()


def samples(text):
    """Of a scrape, in which no family and no series may come twice."""
    families = list(text_string_to_metric_families(text))
    found = [sample for family in families for sample in family.samples]
    assert len({family.name for family in families}) == len(families)
    assert len({(sample.name, frozenset(sample.labels.items())) for sample in found}) == len(found)
    return found


def series(daemon, name, **labels):
    found = samples(daemon.get("/metrics").text)
    return [sample for sample in found if sample.name == name and labels.items() <= sample.labels.items()]


def metric(daemon, name, **labels):
    """The sum of the series that have these labels, or None if there are none."""
    values = [sample.value for sample in series(daemon, name, **labels)]
    return sum(values) if values else None


class Traffic:
    """Asks without pause, from several threads. Leaving the context fails if any answer was wrong or missing."""

    def __init__(self, ask, threads=2):
        self.answers = 0
        self._ask, self._errors, self._stopped = ask, [], threading.Event()
        self._threads = [threading.Thread(target=self._run, daemon=True) for _ in range(threads)]

    @classmethod
    def greedy(cls, daemon):
        return cls(lambda: daemon.check_greedy(MODEL, GREEDY))

    @classmethod
    def forward(cls, daemon):
        return cls(lambda: daemon.check_forward(MODEL, FORWARD))

    def flows(self):
        goal = self.answers + 3 * len(self._threads)
        wait_for(lambda: self._errors or self.answers >= goal)
        if self._errors:
            raise self._errors[0]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.flows()
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                self.flows()
        finally:
            self._stopped.set()
        if kind is None:
            for thread in self._threads:
                thread.join()
            assert not self._errors

    def _run(self):
        while not self._stopped.is_set() and not self._errors:
            try:
                self._ask()
                self.answers += 1
            except Exception as error:
                self._errors.append(error)
