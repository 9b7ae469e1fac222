import platform
import threading
from types import SimpleNamespace

import pynvml
import pytest

from gpud.protocol.wire import DeviceInfo
from gpud.worker.hardware.hardware import GIB, describe_machine, find_gpus, free_host_memory, offer_devices, visible

GPUS = [DeviceInfo(name=f"cuda:{n}", uuid=f"GPU-{end}", budget_bytes=100) for n, end in enumerate(["aa", "ab", "c"])]


def summary(offers):
    return [(offer.name, offer.failure or offer.budget_bytes) for offer in offers]


def test_a_hung_gpu_probe_fails_the_gpus_and_leaves_the_cpu(caplog):
    released = threading.Event()
    try:
        offers = offer_devices({"cuda:0": None, "cpu": 5}, released.wait, 0.01)
        assert summary(offers) == [("cuda:0", "the GPU driver did not answer in 0.01 s"), ("cpu", 5)]
        assert [offer.name for offer in offer_devices({}, released.wait, 0.01)] == ["cpu"]
        assert "serving without GPUs: the GPU driver did not answer in 0.01 s" in caplog.messages
    finally:
        released.set()


def test_a_failing_driver_gives_its_cause():
    def probe():
        raise OSError("fell off the bus")

    (offer,) = offer_devices({"cuda:0": 9}, probe)
    assert offer.budget_bytes == 0 and "fell off the bus" in offer.failure


def test_named_devices_get_their_budgets():
    offers = offer_devices({"cuda:2": None, "cuda:0": 7, "cuda:5": 7}, lambda: GPUS)
    assert summary(offers) == [("cuda:2", 100), ("cuda:0", 7), ("cuda:5", "there is no such GPU")]
    assert [offer.name for offer in offer_devices({}, lambda: GPUS)] == ["cuda:0", "cuda:1", "cuda:2", "cpu"]


@pytest.mark.parametrize(
    ("setting", "indices"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        ("2, 0", [2, 0]),
        ("1,7,0", [1]),
        ("GPU-c,GPU-ab", [2, 1]),
        ("GPU-a", []),
    ],
)
def test_cuda_visible_devices(setting, indices):
    assert list(visible(GPUS, setting)) == [GPUS[n] for n in indices]


@pytest.fixture
def nvml(monkeypatch):
    """A stand-in with a GPU of each kind. A kind is also the GPU's handle."""
    kinds = ["forbidden", "mig", "lost", "integrated", "fine"]

    def answer(name, value, **errors):
        def call(handle=None, *_):
            kind = kinds[handle] if isinstance(handle, int) else handle
            if code := errors.get(kind):
                raise pynvml.NVMLError(code)
            return value(kind) if callable(value) else value

        monkeypatch.setattr(pynvml, f"nvml{name}", call)

    for name in ("Init", "Shutdown", "DeviceGetNumGpuCores", "DeviceGetMaxClockInfo", "DeviceGetMemoryBusWidth"):
        answer(name, 1)
    for name in ("SystemGetDriverVersion", "DeviceGetName"):
        answer(name, "some")
    answer("DeviceGetCount", len(kinds))
    answer("DeviceGetHandleByIndex", str, forbidden=pynvml.NVML_ERROR_NO_PERMISSION, lost=pynvml.NVML_ERROR_GPU_IS_LOST)
    answer("DeviceGetUUID", "GPU-{}".format)
    answer("DeviceGetMigMode", lambda kind: [kind == "mig", 0], fine=pynvml.NVML_ERROR_NOT_SUPPORTED)
    memory = SimpleNamespace(total=50 * GIB, free=40 * GIB)
    answer("DeviceGetMemoryInfo", memory, integrated=pynvml.NVML_ERROR_NOT_SUPPORTED)
    answer("DeviceGetCudaComputeCapability", (9, 0))
    monkeypatch.setattr("importlib.util.find_spec", bool)
    monkeypatch.setattr("os.environ", {})


def test_gpus_are_numbered_as_cuda_does_and_an_unusable_one_says_why(nvml):
    mig, integrated, fine, forbidden, lost = find_gpus()
    assert (fine.name, fine.uuid, fine.failure, fine.budget_bytes) == ("cuda:2", "GPU-fine", "", 37.5 * GIB)
    for gpu, cause in ((mig, "MIG"), (integrated, "no memory of its own"), (forbidden, "Permissions"), (lost, "lost")):
        assert cause in gpu.failure and gpu.budget_bytes == 0


def test_a_visible_device_that_is_no_gpu_is_named(caplog):
    assert list(visible(GPUS, "0,MIG-1234,1")) == GPUS[:1] and "MIG-1234" in caplog.text


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({"a/b/memory.max": "9000", "a/b/memory.stat": "anon 1000\nfile 5000\n"}, 8000),
        ({"a/b/memory.max": "max", "a/memory.max": "7000", "a/memory.stat": "anon 3000", "c/memory.max": "1"}, 4000),
        ({"memory.max": "10", "memory.stat": "anon 30"}, 0),
        ({"memory/memory.limit_in_bytes": "6000", "memory/memory.stat": "rss 1\ntotal_rss 500"}, 5500),
    ],
)
def test_host_memory_respects_the_tightest_cgroup(tmp_path, files, free):
    for name, text in (files | {"membership": "0::/a/b\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_host_memory(tmp_path, tmp_path / "membership") == free


@pytest.mark.parametrize(
    ("cpuinfo", "product", "vendor"),
    [
        ("vendor_id\t: AuthenticAMD\nmodel\t\t: 17\nmodel name\t: EPYC 9654\n\n", "EPYC 9654", "AuthenticAMD"),
        ("processor\t: 0\nCPU part\t: 0xd4f\n", platform.machine(), ""),
    ],
)
def test_the_machine_is_described(tmp_path, cpuinfo, product, vendor):
    (tmp_path / "cpuinfo").write_text(cpuinfo)
    machine = describe_machine(tmp_path / "cpuinfo")
    assert (machine.product, machine.vendor) == (product, vendor)
    assert machine.cores and machine.memory_bytes > free_host_memory() and platform.release() in machine.driver
