"""What the controller stores. States are not among it: they follow from these rows and the workers' reports."""

from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from gpud.checkpoint.external.checkpoint import ExternalCheckpoint
from gpud.checkpoint.inventory import Stamps
from gpud.control.placement.allocation import DeviceRef, InstancePlacement
from gpud.control.placement.footprint import Footprint, Sizing, measure_external
from gpud.protocol.expert_set import ExpertSet
from gpud.protocol.wire import OWN_BACKENDS, KeyLimits, ProxyMode, WorkerInfo


def wall_time() -> datetime:
    """For people to read. No decision depends on it."""
    return datetime.now(UTC)


class Row(Struct, frozen=True, kw_only=True):
    id: int = 0
    name: str
    created_at: datetime = field(default_factory=wall_time)
    updated_at: datetime = field(default_factory=wall_time)


class ClusterRow(Row, frozen=True, kw_only=True):
    provider: str


class WorkerRow(Row, frozen=True, kw_only=True):
    identity_hash: str
    credential_hash: str
    secret: bytes
    """Its channel keys and forwarding token derive from this."""
    boot: str
    info: WorkerInfo = field(name="introduction")
    cluster: str
    labels: dict[str, str]
    proxy_mode: ProxyMode = "direct"
    maintenance: bool = False
    draining: bool = False
    deleting: bool = False
    """Once it is drained."""
    drain_failure: str = ""
    """Why its last drain was given up."""


class OwnPin(Struct, frozen=True, tag_field="kind", tag="own"):
    """A checkpoint that gpud serves itself, as it was deployed. Its `Inventory` is stored beside the row."""

    fingerprint: str
    stamps: Stamps
    footprint: Footprint
    """Measured again at each start. The stored one stands in only while the model's manifest cannot be had."""


class ExternalPin(Struct, frozen=True, dict=True, tag_field="kind", tag="external"):
    """A checkpoint for an external backend, as it was deployed."""

    fingerprint: str
    stamps: Stamps
    checkpoint: ExternalCheckpoint

    @cached_property
    def footprint(self) -> Footprint:
        return measure_external(self.checkpoint)


Pinned = OwnPin | ExternalPin


class ModelRow(Row, frozen=True, kw_only=True):
    aliases: list[str] = []
    source: str
    repository: str | None = None
    folder: str | None = None
    """For a repository, the name of this is the commit."""
    pinned: Pinned | None = None
    """None until the download is complete."""
    cluster: str
    backend: str
    backend_parameters: list[str] = []
    env: dict[str, str] = {}
    replicas: int
    expert_copies: int
    worker_selector: dict[str, str]
    max_context: int | None
    kv_cache_bytes: int | None
    chat_template: str | None = None
    speculation: Literal["auto", "off"] = "auto"
    restart_on_error: bool
    instances_made: int = 0
    has_served: bool = False
    """Since it was deployed, or last stopped."""
    hot: list[ExpertSet] | None = None
    """See `Demand.hot`."""
    removed: bool = False
    """See `is_removed`."""

    @property
    def outside(self) -> bool:
        """Whether an outside engine serves it."""
        return self.backend not in OWN_BACKENDS

    @property
    def path(self) -> Path:
        assert self.folder
        return Path(self.folder)

    @property
    def wanted_instances(self) -> int:
        return 0 if self.backend == "experts" else self.replicas

    @property
    def sizing(self) -> Sizing:
        assert self.pinned
        return Sizing(self.pinned.footprint, self.max_context, self.kv_cache_bytes, self.speculation == "auto")


class InstanceRow(Row, frozen=True, kw_only=True):
    model: int
    placement: InstancePlacement | None = None
    moving: bool = False
    """A better place is to be had. It serves until its replacement does."""
    retiring: bool = False
    """It takes no new request, and goes when it is idle."""
    outdated: bool = False
    """It runs with settings that its model no longer has. It serves until it is replaced."""
    removed: bool = False
    """See `is_removed`."""
    restart_count: int = 0
    last_restart_at: datetime | None = None


class AssignmentRow(Row, frozen=True, kw_only=True):
    """The experts of one model that are assigned to one device."""

    model: int
    device: DeviceRef
    experts: ExpertSet


class KeyRow(Row, frozen=True, kw_only=True):
    key_hash: str
    models: list[str] | None = None
    expires_at: datetime | None = None
    max_concurrency: int | None = None
    tokens_per_day: int | None = None

    @property
    def limits(self) -> KeyLimits:
        return KeyLimits(**{name: getattr(self, name) for name in KeyLimits.__struct_fields__})


class DismissalRow(Row, frozen=True, kw_only=True):
    """A deleted worker's process, named by its boot id, which may not enrol again."""

    credential_hash: str = ""
    """Good only for being told so."""


def is_removed(row: Row) -> bool:
    """Such a row stays only until its open requests have ended. It is gone from the API, and its name is free."""
    return isinstance(row, ModelRow | InstanceRow) and row.removed
