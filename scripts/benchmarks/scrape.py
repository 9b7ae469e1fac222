"""The time of a scrape of a controller with a large fleet: simulated workers that run simulated instances."""

import argparse
import heapq
import resource
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from gpud.experts.channel.server import ChannelServer
from gpud.protocol import wire
from scripts.benchmarks.fleet import BOOT, THREADS, Simulated, T
from scripts.benchmarks.timing import spread
from tests.support.cluster import CONTEXT, MODEL, metric
from tests.support.daemons import CHECKPOINTS, Daemon, Daemons, wait_for

REPLICAS = 100
"""Of each model. They are deployed in turn, since heartbeats wait while instances are placed."""


class Obedient(Simulated):
    """Reports that it holds and runs whatever it is told to."""

    _status: wire.Status | None = None

    def beat(self, **news: object) -> float:
        status, self._status = self._status, None
        return super().beat(**{"status": status} | news)

    def _post(self, route: str, message: object, kind: type[T]) -> T:
        reply = super()._post(route, message, kind)
        if isinstance(reply, wire.Reply) and reply.target:
            models = reply.target.models
            self._status = wire.Status(
                holdings=[
                    wire.ExpertStatus(model=m.id, device=d, loaded=e) for m in models for d, e in m.experts.items()
                ],
                instances=[
                    wire.InstanceReport(id=i.id, attempt=i.attempt, state="running", idle=i.retiring)
                    for m in models
                    for i in m.instances
                ],
            )
        return reply


def drive(controller: Daemon, numbers: range, channel_port: int, done: threading.Event) -> None:
    workers: list[Simulated] = []
    waiting = list(numbers)
    while (waiting or workers) and not done.is_set():
        if waiting and not (workers and workers[0].due <= time.monotonic()):
            heapq.heappush(workers, Obedient(controller, waiting.pop(), channel_port))
        elif not done.wait(max(workers[0].due - time.monotonic(), 0)):
            workers[0].beat()
            heapq.heapreplace(workers, workers[0])


def measure(controller: Daemon, options: argparse.Namespace) -> None:
    def reach(name: str, count: int, **labels: str) -> None:
        wait_for(
            lambda: time.sleep(1) or metric(controller, name, **labels) == count, 900, lambda: controller.log[-2000:]
        )

    reach("gpud_worker_status", options.workers, state="ready")
    for first in range(0, options.instances, REPLICAS):
        model = {"name": f"model-{first}", "replicas": min(REPLICAS, options.instances - first), "max_context": CONTEXT}
        controller.call("POST", "/api/v1/models", model | {"source": str(CHECKPOINTS / MODEL)})
        reach("gpud_model_instance_status", first + model["replicas"], state="running")
    print(f"{options.workers} workers are ready and {options.instances} instances run")

    for path in ("/metrics", "/metrics/targets"):
        times = []
        for _ in range(options.scrapes):
            time.sleep(0.13)  # so that scrapes fall on every phase of the cache's refresh
            began = time.perf_counter()
            reply = controller.get(path)
            times.append(1000 * (time.perf_counter() - began))
            assert reply.ok
        slow = sorted(times)[len(times) * 99 // 100]
        print(f"{path}: {len(reply.content) / 1e6:.2f} MB in {spread(times)} ms, 99% within {slow:.0f} ms")
    print(f"the cache is {metric(controller, 'gpud_metrics_cache_age_seconds'):.1f} s old")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--instances", type=int, default=1000)
    parser.add_argument("--scrapes", type=int, default=200)
    options = parser.parse_args()

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    channel, done = ChannelServer("127.0.0.1", 0, True, BOOT, lambda: None), threading.Event()
    channel.admit(wire.Target())
    channel.loop.start()
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons, ThreadPoolExecutor(THREADS) as pool:
        controller = daemons.start("controller", "--no-worker")
        groups = [range(n, options.workers, THREADS) for n in range(THREADS)]
        runs = pool.map(lambda numbers: drive(controller, numbers, channel.port, done), groups)
        try:
            measure(controller, options)
        finally:
            done.set()
            list(runs)
    channel.stop()


if __name__ == "__main__":
    main()
