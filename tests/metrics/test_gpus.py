"""GPU readings, from a stand-in for NVML."""

import threading
from types import SimpleNamespace

import pynvml
import pytest

from gpud.metrics import render
from gpud.protocol.wire import DeviceInfo, Status, Target
from gpud.worker.hardware.gpu_watch import STALE_SECONDS, GpuWatch
from gpud.worker.metrics import WorkerMetrics
from tests.support.cluster import samples
from tests.support.daemons import wait_for


@pytest.fixture
def hung(monkeypatch):
    """Lists the calls that hang. `GPU-lost` has fallen off the bus, and no GPU can tell its power."""
    released, calls = threading.Event(), []

    def handle(uuid):
        if uuid == "GPU-lost":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        if uuid == "GPU-hung":
            calls.append(uuid)
            released.wait()
            raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)

    def power(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr("gpud.worker.hardware.gpu_watch._start_nvml", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda _: SimpleNamespace(total=80, used=30))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda _: SimpleNamespace(gpu=25))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTemperature", lambda *_: 61)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPowerUsage", power)
    yield calls
    released.set()


def test_a_hung_gpu_holds_up_neither_the_scrape_nor_the_loop_nor_the_other_gpus(hung, caplog):
    uuids = ["GPU-hung", "GPU-lost", "GPU-fine"]
    devices = [
        DeviceInfo(name=f"cuda:{n}", uuid=uuid, product="NVIDIA H100", budget_bytes=1) for n, uuid in enumerate(uuids)
    ]
    introduction = SimpleNamespace(name="w", devices=devices)
    worker = SimpleNamespace(introduction=introduction, target=Target(), status=Status, decoders=list, meters=list)
    metrics = WorkerMetrics(worker)

    def readings():
        found = samples(render(metrics.collect()).decode())
        assert {s.labels["product"] for s in found if "uuid" in s.labels} == {"NVIDIA_H100"}
        return {(s.labels["uuid"], s.name.removeprefix("gpud_gpu_")): s.value for s in found if "uuid" in s.labels}

    (loop,) = metrics.loops
    loop.start()
    for _ in range(3):
        before = loop.progress_at
        loop.wake()
        wait_for(lambda before=before: loop.progress_at > before and readings()["GPU-fine", "up"] and caplog.messages)
    wait_for(lambda: hung and "GPU-lost" in caplog.text)
    assert loop.stop(60) and hung == ["GPU-hung"]
    assert readings() == {
        ("GPU-hung", "up"): 0,
        ("GPU-lost", "up"): 0,
        ("GPU-fine", "up"): 1,
        ("GPU-fine", "memory_total_bytes"): 80,
        ("GPU-fine", "memory_used_bytes"): 30,
        ("GPU-fine", "utilization_ratio"): 0.25,
        ("GPU-fine", "temperature_celsius"): 61,
    }
    assert len([message for message in caplog.messages if "GPU-lost" in message]) == 1


def test_an_old_reading_is_not_passed_off_as_current():
    now = 0.0
    watch = GpuWatch(["GPU-a"], lambda _: {"power_watts": 70}, lambda: now)
    watch.ask()
    wait_for(lambda: watch.reading("GPU-a") == {"power_watts": 70})
    now += STALE_SECONDS + 1
    assert watch.reading("GPU-a") is None
