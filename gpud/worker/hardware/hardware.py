"""Finds this machine's devices and their default budgets, without starting CUDA."""

import contextlib
import importlib.util
import logging
import os
import platform
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import psutil
import pynvml
from msgspec.structs import replace

from gpud.errors import describe
from gpud.protocol.wire import DeviceInfo
from gpud.sizes import format_size

log = logging.getLogger(__name__)

PROBE_SECONDS = 10.0
GIB = 2**30
CORE_SPEED, HOST_SPEED = 12 * 10**9, 200 * 10**9
"""Typical rates of reading memory, in bytes a second. Only their ratios to other devices' matter."""
CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def find_gpus() -> list[DeviceInfo]:
    """Under the names that CUDA will give them."""
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # which is NVML's order
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return []
    try:
        gpus = [_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()
    gpus.sort(key=lambda gpu: not gpu.uuid)  # NVML counts a GPU that is lost or forbidden, and CUDA does not
    return [
        replace(gpu, name=f"cuda:{n}") for n, gpu in enumerate(visible(gpus, os.environ.get("CUDA_VISIBLE_DEVICES")))
    ]


def visible(gpus: list[DeviceInfo], setting: str | None) -> Iterator[DeviceInfo]:
    """CUDA_VISIBLE_DEVICES lists indices or the starts of UUIDs, and ends at the first entry that matches nothing."""
    for entry in map(str.strip, map(str, range(len(gpus)) if setting is None else setting.split(","))):
        found = [gpu for n, gpu in enumerate(gpus) if entry == str(n) or (entry and gpu.uuid.startswith(entry))]
        if len(found) != 1:
            if entry not in ("", "-1"):
                log.warning("CUDA_VISIBLE_DEVICES is read only up to %s, which names no single whole GPU", entry)
            return
        yield found[0]


def offer_devices(
    budgets: Mapping[str, int | None],
    probe: Callable[[], list[DeviceInfo]] = find_gpus,
    patience: float = PROBE_SECONDS,
    cpu_threads: int = 0,
) -> list[DeviceInfo]:
    """The devices named in `budgets`, or all if it is empty."""
    gpus, failure = ([], "") if set(budgets) == {"cpu"} else _probe_aside(probe, patience)
    free = free_host_memory()
    cpu = replace(describe_machine(), budget_bytes=max(free - max(GIB, free // 10), free // 4))
    cpu = replace(cpu, speed=min(CORE_SPEED * min(cpu_threads or cpu.cores, cpu.cores), HOST_SPEED))
    found = {device.name: device for device in [*gpus, cpu]}
    if failure and not budgets:
        log.warning("serving without GPUs: %s", failure)
    offers = []
    for name, budget in (budgets or dict.fromkeys(found)).items():
        device = found.get(name) or DeviceInfo(name=name, budget_bytes=0, failure=failure or "there is no such GPU")
        if device.failure:
            log.warning("%s is unusable: %s", name, device.failure)
        elif budget is not None:
            if budget > device.budget_bytes:
                log.warning("the budget of %s is more than the %s it can spare", name, format_size(device.budget_bytes))
            device = replace(device, budget_bytes=budget)
        offers.append(device)
    return offers


def describe_machine(cpuinfo: Path = Path("/proc/cpuinfo")) -> DeviceInfo:
    """The host as a device with no budget. An Arm kernel names neither the model nor its vendor."""
    lines = (line.partition(":") for line in cpuinfo.read_text().splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    system = f"{platform.system()} {platform.release()}"
    with contextlib.suppress(OSError):
        system = f"{platform.freedesktop_os_release()['PRETTY_NAME']}, {system}"
    return DeviceInfo(
        name="cpu",
        product=facts.get("model name") or platform.machine(),
        budget_bytes=0,
        vendor=facts.get("vendor_id", ""),
        memory_bytes=psutil.virtual_memory().total,
        cores=usable_cores(),
        driver=system,
    )


def free_host_memory(cgroups: Path = CGROUPS, membership: Path = MEMBERSHIP) -> int:
    free: int = psutil.virtual_memory().available
    for folder, limit, used in (
        *((folder, "memory.max", "anon") for folder in _own_cgroups(cgroups, membership)),
        (cgroups / "memory", "memory.limit_in_bytes", "total_rss"),
    ):
        if (words := _words(folder / limit)) and words[0].isdigit():
            stats = _words(folder / "memory.stat")
            free = min(free, int(words[0]) - int(dict(zip(stats[::2], stats[1::2], strict=True)).get(used, 0)))
    return max(free, 0)


def usable_cores() -> int:
    """Physical ones, since a second thread on a core adds neither memory bandwidth nor multipliers."""
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({tuple(_words(Path(topology.format(cpu)))) or cpu for cpu in os.sched_getaffinity(0)})
    for folder in _own_cgroups(CGROUPS, MEMBERSHIP):
        if (words := _words(folder / "cpu.max")) and words[0].isdigit():
            cores = min(cores, max(int(words[0]) // int(words[1]), 1))
    return cores


def _gpu(index: int) -> DeviceInfo:
    gpu = DeviceInfo(name="cuda:0", budget_bytes=0)
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid, product = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
        gpu = replace(gpu, uuid=uuid, product=product, vendor="NVIDIA", driver=pynvml.nvmlSystemGetDriverVersion())
        with contextlib.suppress(pynvml.NVMLError):  # most GPUs have no such mode
            if pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
                return replace(gpu, failure="it is in MIG mode, and gpud needs a whole GPU; try `nvidia-smi -mig 0`")
        try:
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        except pynvml.NVMLError_NotSupported:
            return replace(gpu, failure="it reports no memory of its own, and gpud cannot budget shared memory")
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        cores, speed = 0, 0
        with contextlib.suppress(pynvml.NVMLError):  # not every GPU tells, and none is the worse for that
            cores = pynvml.nvmlDeviceGetNumGpuCores(handle)
            megahertz = pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_MEM)
            speed = 2 * 10**6 * megahertz * pynvml.nvmlDeviceGetMemoryBusWidth(handle) // 8
    except pynvml.NVMLError as error:
        return replace(gpu, failure=f"NVML: {error}")
    failure = ""
    if major < 8:
        failure = f"it is sm_{major}{minor}, and gpud's kernels need sm_80 (Ampere) or newer"
    elif not all(map(importlib.util.find_spec, ("cupy", "triton"))):
        failure = "CuPy or Triton is missing; install gpud with its `cuda12` or `cuda13` extra"
    budget = 0 if failure else max(memory.free - 3 * GIB // 2 - memory.total // 50, 0)
    speed = speed or 10**12
    return replace(gpu, budget_bytes=budget, failure=failure, memory_bytes=memory.total, cores=cores, speed=speed)


def _probe_aside(probe: Callable[[], list[DeviceInfo]], patience: float) -> tuple[list[DeviceInfo], str]:
    """A sick driver can hang in a call that nothing interrupts."""
    results: queue.SimpleQueue[tuple[list[DeviceInfo], str]] = queue.SimpleQueue()

    def run() -> None:
        try:
            results.put((probe(), ""))
        except Exception as error:
            results.put(([], f"the GPU driver failed: {describe(error)}"))

    threading.Thread(target=run, name="gpu-probe", daemon=True).start()
    try:
        return results.get(timeout=patience)
    except queue.Empty:
        return [], f"the GPU driver did not answer in {patience:g} s"


def _own_cgroups(cgroups: Path, membership: Path) -> list[Path]:
    """This process's cgroup (version 2) and those above it."""
    paths = [Path(line[3:].lstrip("/")) for line in _words(membership) if line.startswith("0::")]
    return [cgroups / folder for path in paths for folder in (path, *path.parents)]


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
