"""A worker's own metrics: its machine, its devices and what its instances serve."""

from collections.abc import Iterator

import psutil
from prometheus_client.core import Metric

from gpud.device.interface import PAGE_TOKENS
from gpud.engine.meter import Meter
from gpud.metrics import MetricFamily, one_word
from gpud.protocol.wire import ModelTarget
from gpud.worker.hardware.gpu_watch import GpuWatch
from gpud.worker.worker import WorkerAgent

_GPU_FIGURES = {
    "memory_total_bytes": "Memory of a GPU",
    "memory_used_bytes": "Memory of a GPU that any process uses",
    "utilization_ratio": "Share of the time in which a kernel ran",
    "temperature_celsius": "Temperature of a GPU",
    "power_watts": "Power that a GPU draws",
}
_CPU_MODES = ("user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal")
_METER_FAMILIES = list(Meter().registry.collect())


class WorkerMetrics:
    def __init__(self, worker: WorkerAgent) -> None:
        self._worker = worker
        self._gpus = [device for device in worker.introduction.devices if device.uuid]
        self._watch = GpuWatch([gpu.uuid for gpu in self._gpus])
        self.loops = [self._watch.loop] if self._gpus else []

    def collect(self) -> Iterator[Metric]:
        own = {"worker_id": str(self._worker.target.worker_id), "worker_name": self._worker.introduction.name}
        for group in (_host, self._devices, self._gpu_readings, self._queues, self._meters):
            yield from group(own)

    def _devices(self, own: dict[str, str]) -> Iterator[Metric]:
        budget = MetricFamily("gpud_device_budget_bytes", "Memory of a device that gpud may use")
        used = MetricFamily("gpud_device_used_bytes", "What experts and instances take of that budget")
        failed = MetricFamily("gpud_device_failed", "1 for a device that was unusable when the worker started")
        taken = self._worker.status().used_bytes
        for device in self._worker.introduction.devices:
            budget.add(device.budget_bytes, own, device=device.name)
            used.add(taken.get(device.name, 0), own, device=device.name)
            failed.add(bool(device.failure), own, device=device.name)
        yield from (budget, used, failed)

    def _gpu_readings(self, own: dict[str, str]) -> Iterator[Metric]:
        up = MetricFamily("gpud_gpu_up", "1 while the driver answers for a GPU")
        figures = {name: MetricFamily(f"gpud_gpu_{name}", meaning) for name, meaning in _GPU_FIGURES.items()}
        for gpu in self._gpus:
            labels = own | {"device": gpu.name, "uuid": gpu.uuid, "product": one_word(gpu.product)}
            reading = self._watch.reading(gpu.uuid)
            up.add(reading is not None, labels)
            for name, value in (reading or {}).items():
                figures[name].add(value, labels)
        yield from (up, *figures.values())

    def _queues(self, own: dict[str, str]) -> Iterator[Metric]:
        running = MetricFamily("gpud_running_sequences", "Sequences in an instance's batch")
        waiting = MetricFamily("gpud_queue_length", "Sequences that wait for a place in it")
        size = MetricFamily("gpud_kv_cache_tokens", "Tokens that an instance's KV cache has room for")
        used = MetricFamily("gpud_kv_cache_usage_ratio", "Share of that cache which running sequences hold")
        for model, instance in self._worker.decoders():
            if engine := instance.engine:
                labels, pages = own | _instance_labels(model, instance.target.name), engine.batcher.pages
                for family, count in zip((running, waiting), engine.batcher.load(), strict=True):
                    family.add(count, labels)
                size.add(pages.count * PAGE_TOKENS, labels)
                used.add(1 - pages.free / pages.count, labels)
        yield from (running, waiting, size, used)

    def _meters(self, own: dict[str, str]) -> Iterator[Metric]:
        meters = [
            (model, instance.target.name, engine.batcher.meter)
            for model, instance in self._worker.decoders()
            if (engine := instance.engine)
        ]
        families = {f.name: Metric(f.name, f.documentation, f.type) for f in _METER_FAMILIES}
        for model, name, meter in meters + self._worker.meters():
            labels = own | _instance_labels(model, name)
            for family in meter.registry.collect():
                families[family.name].samples += [s._replace(labels=labels | s.labels) for s in family.samples]
        yield from families.values()


def _instance_labels(model: ModelTarget, name: str) -> dict[str, str]:
    return {"model_id": str(model.id), "model_name": model.name, "model_instance_name": name}


def _host(own: dict[str, str]) -> Iterator[Metric]:
    cpu = MetricFamily("gpud_node_cpu_seconds_total", "Time that the machine's cores have spent, together", "counter")
    times, memory = psutil.cpu_times(), psutil.virtual_memory()
    for mode in _CPU_MODES:
        cpu.add(getattr(times, mode), own, mode=mode)
    yield cpu
    yield MetricFamily("gpud_node_memory_total_bytes", "Memory of the machine").add(memory.total, own)
    yield MetricFamily("gpud_node_memory_available_bytes", "Memory that is free or can be freed").add(
        memory.available, own
    )
