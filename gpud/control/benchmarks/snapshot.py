"""What a benchmark ran on. Pure."""

from collections import Counter
from pathlib import Path
from typing import Any

from gpud.bench.records import GpuSnapshot, InstanceSnapshot, Snapshot, WorkerSnapshot
from gpud.control.decide import views
from gpud.control.decide.rows import ExternalPin, InstanceRow, ModelRow, WorkerRow
from gpud.control.decide.world import World
from gpud.protocol.wire import DeviceInfo


def take_snapshot(world: World, notes: views.Notes, row: InstanceRow) -> dict[str, Any]:
    """A benchmark's fields, for an instance that runs."""
    record, model, report = views.instance(world, notes, row), world.models[row.model], world.report(row)
    assert row.placement and report
    home = world.workers[row.placement.device.worker]
    devices = list(dict.fromkeys([*row.placement.devices, *sorted(world.loaded(row.model))]))
    addresses = (home.info.address, home.info.endpoint.address)
    instance = InstanceSnapshot(
        name=row.name,
        state=record.state,
        state_message=record.state_message,
        worker=home.name,
        source=model.source,
        resolved_path=str(resolved_path(model)),
        backend=model.backend,
        backend_version=home.info.version if model.backend == "builtin" else report.version,
        backend_parameters=model.backend_parameters,
        command=report.command,
        env=sorted(model.env),
        max_context=record.max_context,
        claim_bytes=row.placement.memory.claim_bytes * len(row.placement.devices),
        ports=[report.port] if report.port else [int(address.rpartition(":")[2]) for address in addresses],
        devices=[f"{world.workers[device.worker].name}/{device.name}" for device in devices],
        subordinate_workers=record.subordinate_workers,
    )
    workers = [world.workers[number] for number in dict.fromkeys(device.worker for device in devices)]
    gpus = [_gpu(world.workers[device.worker], device.name) for device in devices if device.gpu]
    return {
        "snapshot": Snapshot([instance], list(map(_worker, workers)), gpus),
        "gpu_summary": ", ".join(f"{n} x {name}" for name, n in sorted(Counter(g.name for g in gpus).items())) or None,
        "gpu_vendor_summary": ", ".join(sorted({gpu.vendor for gpu in gpus})) or None,
    }


def resolved_path(model: ModelRow) -> Path:
    """On the controller: the checkpoint's folder, or a GGUF file."""
    return model.path / model.pinned.checkpoint.entry if isinstance(model.pinned, ExternalPin) else model.path


def _worker(row: WorkerRow) -> WorkerSnapshot:
    cpu = row.info.machine or _device(row, "cpu")
    return WorkerSnapshot(
        name=row.name,
        version=row.info.version,
        cpu=cpu.product,
        cpu_cores=cpu.cores,
        memory_bytes=cpu.memory_bytes,
        os=cpu.driver,
    )


def _gpu(row: WorkerRow, name: str) -> GpuSnapshot:
    gpu = _device(row, name)
    return GpuSnapshot(
        worker=row.name,
        device=name,
        name=gpu.product,
        vendor=gpu.vendor,
        memory_bytes=gpu.memory_bytes,
        cores=gpu.cores,
        driver=gpu.driver,
    )


def _device(row: WorkerRow, name: str) -> DeviceInfo:
    unknown = DeviceInfo(name=name, budget_bytes=0)
    return next((device for device in row.info.devices if device.name == name), unknown)
