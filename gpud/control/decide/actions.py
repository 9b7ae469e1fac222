"""What reconciling can ask for. The scheduler carries each out, and logs its reason."""

from dataclasses import dataclass

from gpud.control.decide.rows import InstanceRow, ModelRow, WorkerRow
from gpud.control.placement.allocation import DeviceRef


@dataclass(frozen=True)
class CreateInstance:
    """A new instance, which placement then finds a device for."""

    model: ModelRow
    reason: str


@dataclass(frozen=True)
class DeleteInstances:
    """At once, whatever requests they have."""

    instances: list[InstanceRow]
    reason: str


@dataclass(frozen=True)
class RetireInstance:
    """It takes no new request, and is deleted when its last one ends. One with no placement goes at once."""

    instance: InstanceRow
    reason: str


@dataclass(frozen=True)
class ReplaceInstances:
    """They stop counting as replicas, but serve until their replacements do."""

    instances: list[InstanceRow]
    reason: str


@dataclass(frozen=True)
class KeepInstance:
    """Calls off its replacement."""

    instance: InstanceRow
    reason: str


@dataclass(frozen=True)
class RestartInstance:
    """Another attempt on the same device."""

    instance: InstanceRow
    reason: str


@dataclass(frozen=True)
class RescheduleInstance:
    """Another attempt on some device other than those to `avoid`."""

    instance: InstanceRow
    reason: str
    avoid: tuple[DeviceRef, ...]


@dataclass(frozen=True)
class DeleteModel:
    """One that was removed, and has no request left. Its experts are freed."""

    model: ModelRow
    reason: str


@dataclass(frozen=True)
class CompleteDrain:
    """The worker goes into maintenance."""

    worker: WorkerRow
    reason: str


@dataclass(frozen=True)
class AbortDrain:
    """The worker keeps what it still has, and takes new work again."""

    worker: WorkerRow
    reason: str


@dataclass(frozen=True)
class DeleteWorker:
    """Its process may not enrol again."""

    worker: WorkerRow
    reason: str


Action = (
    CreateInstance
    | DeleteInstances
    | RetireInstance
    | ReplaceInstances
    | KeepInstance
    | RestartInstance
    | RescheduleInstance
    | DeleteModel
    | CompleteDrain
    | AbortDrain
    | DeleteWorker
)
