"""A large fleet: the time to place DeepSeek-V3, and a controller under many simulated workers."""

import argparse
import heapq
import http.client
import random
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import psutil

from gpud import __version__
from gpud.control.placement.allocation import Demand, Host
from gpud.control.placement.footprint import Footprint, Sizing
from gpud.control.placement.placement import place
from gpud.experts.channel.server import ChannelServer
from gpud.protocol import wire
from scripts.benchmarks.timing import spread
from tests.support.daemons import Daemon, Daemons

T = TypeVar("T")
BOOT = "simulated"
THREADS = 8


def placement_seconds() -> float:
    footprint = Footprint(tuple(range(3, 61)), 256, (44_040_192,) * 58, 17 * 10**9, 500_000, 70_272, 163_840)
    budgets = [{"cuda:0": random.randrange(8, 24) * 10**9} for _ in range(98)] + [{"cuda:0": 80 * 10**9}] * 2
    hosts = [Host(n, f"w{n}", "default", {}, "up", budget) for n, budget in enumerate(budgets, 1)]
    began = time.perf_counter()
    plan = place(hosts, [Demand(1, "deepseek-v3", "default", {}, Sizing(footprint), 2, unplaced=[1, 2])])
    seconds = time.perf_counter() - began
    assert sum(map(len, plan.assignments[1].values())) == 2 * 14_848
    return seconds


class Simulated:
    """Speaks the real exchange on a connection of its own. All share one real channel, which answers the probes."""

    def __init__(self, controller: Daemon, number: int, channel_port: int) -> None:
        self._connection = http.client.HTTPConnection(controller.url.removeprefix("http://"), timeout=30)
        self._credential = self._version = self._directory_version = ""
        info = wire.WorkerInfo(
            name=f"worker-{number}",
            version=__version__,
            address="127.0.0.1:1",
            endpoint=wire.Endpoint(address=f"tcp://127.0.0.1:{channel_port}"),
            devices=[wire.DeviceInfo(name=f"cuda:{n}", budget_bytes=80 * 10**9) for n in range(8)],
        )
        enrolment = wire.Enrolment(identity=f"simulated-worker-{number}", boot=BOOT, introduction=info)
        self._credential = self._post("enrol", enrolment, wire.Admission).credential
        self.due = 0.0
        self.beat(introduction=info, status=wire.Status())

    def beat(self, **news: object) -> float:
        """Returns the seconds that it took."""
        began = time.monotonic()
        report = wire.Report(boot=BOOT, target_version=self._version, directory_version=self._directory_version, **news)
        reply = self._post("exchange", report, wire.Reply)
        assert not reply.resend
        self._version = reply.target.version if reply.target else self._version
        self._directory_version = reply.directory.version if reply.directory else self._directory_version
        self.due = time.monotonic() + reply.interval
        return time.monotonic() - began

    def __lt__(self, other: "Simulated") -> bool:
        return self.due < other.due

    def _post(self, route: str, message: object, kind: type[T]) -> T:
        headers = {"Authorization": f"Bearer {self._credential}"}
        self._connection.request("POST", f"/api/v1/{route}", wire.encode(message), headers)
        return wire.decode(self._connection.getresponse().read(), kind)


def drive(controller: Daemon, numbers: range, channel_port: int, seconds: float) -> list[float]:
    """Enrol these workers, between the beats of those that are in already, and keep them beating."""
    workers: list[Simulated] = []
    latencies, waiting, end = [], list(numbers), float("inf")
    while time.monotonic() < end:
        if waiting and not (workers and workers[0].due <= time.monotonic()):
            heapq.heappush(workers, Simulated(controller, waiting.pop(), channel_port))
            end = end if waiting else time.monotonic() + seconds
            continue
        time.sleep(max(workers[0].due - time.monotonic(), 0))
        latencies.append(workers[0].beat())
        heapq.heapreplace(workers, workers[0])
    return latencies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=300)
    options = parser.parse_args()
    print(f"14,848 experts twice over 100 workers: {spread(1000 * placement_seconds() for _ in range(5))} ms")

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    channel = ChannelServer("127.0.0.1", 0, True, BOOT, lambda: None)
    channel.admit(wire.Target())
    channel.loop.start()
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons, ThreadPoolExecutor(THREADS) as pool:
        controller, began = daemons.start("controller", "--no-worker"), time.monotonic()
        groups = [range(n, options.workers, THREADS) for n in range(THREADS)]
        runs = pool.map(lambda numbers: drive(controller, numbers, channel.port, options.seconds), groups)
        latencies = sorted(1000 * latency for run in runs for latency in run)
        process = psutil.Process(controller.process.pid)
        cores = sum(process.cpu_times()[:2]) / (time.monotonic() - began)
        ready = sum(worker["state"] == "ready" for worker in controller.items("workers"))
        false = {state: controller.log.count(f" is {state}") for state in ("not_ready", "unreachable")}
        print(f"{ready} of {options.workers} workers are ready after {options.seconds:g} s; false verdicts: {false}")
        slow = latencies[len(latencies) * 99 // 100]
        print(f"{len(latencies)} exchanges: {spread(latencies)} ms, 99% within {slow:.0f} ms")
        print(f"the controller used {cores:.2f} of a core and {process.memory_info().rss / 1e6:.0f} MB")
    channel.stop()


if __name__ == "__main__":
    main()
