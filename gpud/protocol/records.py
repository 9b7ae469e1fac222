"""The records of /api/v1. Request validation and the OpenAPI schemas follow from these declarations."""

from datetime import datetime
from typing import Annotated, Any, Final, Generic, Literal, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType, structs

from gpud.protocol.wire import Labels, Name, ProxyMode

T = TypeVar("T")
Replicas = Annotated[int, Meta(ge=0, le=1024)]
Copies = Annotated[int, Meta(ge=1, le=16)]
ChatTemplate = Annotated[str, Meta(min_length=1, max_length=2**18)]
Context = Annotated[int, Meta(ge=2, lt=2**31)]
Size = Annotated[int, Meta(gt=0, le=2**60)] | Annotated[str, Meta(max_length=64)]
Note = Annotated[str, Meta(max_length=256)]
Backend = Annotated[str, Meta(max_length=128, description="builtin, experts, or an entry in a worker's config")]
Parameters = Annotated[list[Annotated[str, Meta(max_length=16384)]], Meta(max_length=256)]
Variables = Annotated[dict[str, Annotated[str, Meta(max_length=16384)]], Meta(max_length=64)]
Speculation = Literal["auto", "off"]
Aliases = Annotated[list[Name], Meta(max_length=64)]
KeyModels = Annotated[list[Name], Meta(min_length=1, max_length=256, description="Names or aliases")]
Moment = Annotated[datetime, Meta(tz=True)]
Limit = Annotated[int, Meta(ge=1, le=2**53)]
HIDDEN = "[hidden]"
"""Stands for a variable's value in every reply. Sent back in a change, it keeps that value."""
UNKNOWN: Final = "unknown"
"""The state of whatever depends on a worker that has not reported since the controller started. It has no event."""
ClusterState = Literal["ready", "degraded", "unknown"]
WorkerState = Literal["ready", "not_ready", "unreachable", "draining", "maintenance", "unknown"]
ModelState = Literal["pending", "loading", "ready", "degraded", "stopped", "error", "unknown"]
InstanceState = Literal["pending", "starting", "running", "paused", "unreachable", "error", "unknown"]
CopyState = Literal["loaded", "loading", "failed", "lost", "unknown"]


class Record(Struct, kw_only=True):
    id: int
    name: str
    state_message: str = ""
    created_at: datetime
    updated_at: datetime


class Cluster(Record, kw_only=True):
    state: ClusterState
    provider: str


class Device(Struct, kw_only=True):
    name: str
    product: str
    state: Annotated[Literal["ready", "failed", "unknown"], Meta(description="`unknown` while its worker is silent")]
    state_message: str
    budget_bytes: int
    used_bytes: Annotated[int, Meta(description="0 while its worker is silent")]


class ExpertCounts(Struct):
    loaded: int
    loading: int
    failed: int


class Worker(Record, kw_only=True):
    state: WorkerState
    cluster: str
    labels: dict[str, str]
    maintenance: bool
    proxy_mode: ProxyMode
    channel: Annotated[Literal["zeromq", "ucx"], Meta(description="Its best, used with the workers that have it too")]
    address: str
    version: str
    devices: list[Device]
    backends: Annotated[list[str], Meta(description="The outside engines that it offers")]
    experts: ExpertCounts
    heartbeat_at: datetime | None


class Model(Record, kw_only=True):
    state: ModelState
    outage: Annotated[bool, Meta(description="It has served, and should, but does not now")]
    aliases: list[str]
    source: str
    revision: str | None
    cluster: str
    backend: Backend
    backend_parameters: list[str]
    env: Annotated[dict[str, str], Meta(description=f"Each value reads {HIDDEN}")]
    replicas: int
    ready_replicas: int
    expert_copies: int
    worker_selector: dict[str, str]
    max_context: int | None
    kv_cache_bytes: int | None
    chat_template: str | None
    speculation: Speculation
    restart_on_error: bool
    progress: Annotated[float, Meta(description="Of the download and then of the load, from 0 to 1")]
    experts: ExpertCounts
    expert_layers: list[int]


class Instance(Record, kw_only=True):
    state: InstanceState
    model: str
    worker: str | None
    device: str | None
    devices: Annotated[list[str], Meta(description="An outside engine may span several GPUs")]
    max_context: int | None
    subordinate_workers: list[str]
    restart_count: int
    last_restart_at: datetime | None
    version: Annotated[str | None, Meta(description="This, the command and the port are an outside engine's")]
    command: list[str]
    port: int | None


class Logs(Struct):
    lines: list[str]
    next: Annotated[int, Meta(description="Pass it as `after` to get only what follows")]


class LogsQuery(Struct, forbid_unknown_fields=True):
    after: Annotated[int, Meta(ge=0, le=2**62)] = 0
    tail: Annotated[int, Meta(ge=0, le=2**62, description="At most so many of the last lines")] | None = None


class Key(Record, kw_only=True):
    state: Literal["ready", "expired"]
    models: list[str] | None
    expires_at: datetime | None
    max_concurrency: int | None
    tokens_per_day: int | None
    last_used_at: datetime | None


class CreatedKey(Key, kw_only=True):
    key: Annotated[str, Meta(description="Shown only this once")]


class Event(Struct):
    id: int
    created_at: datetime
    type: Annotated[str, Meta(description="The record's kind, a dot, and created, changed, state or deleted")]
    subject: Annotated[int, Meta(description="The record's id")]
    name: str
    state: str | None
    message: str


class Copy(Struct):
    worker: str
    device: str
    state: CopyState


class Expert(Struct):
    layer: int
    expert: int
    tokens: int
    copies: list[Copy]


class Experts(Struct):
    experts: list[Expert]


class Pagination(Struct):
    page: int
    per_page: int
    total: int


class Page(Struct, Generic[T]):
    items: list[T]
    pagination: Pagination


class Portion(Struct):
    """What a model would take of one device."""

    worker: str
    device: str
    experts: int
    expert_bytes: int
    instances: int
    instance_bytes: int
    max_context: int | None


class Build(Struct):
    """One of a repository's GGUF models."""

    file: str
    bytes: int
    fits: bool
    reason: Annotated[str, Meta(description="Why it does not fit, or cannot be served")] = ""


class Expectation(Struct):
    """What one instance should reach in one kind of work."""

    workload: Literal["one stream", "8 streams", "a prompt"]
    tokens_per_second: float
    bound: Annotated[
        Literal["memory", "arithmetic", "link delay", "link rate", "overhead"],
        Meta(description="What a step waits for longest"),
    ]
    bound_at: Annotated[str, Meta(description="The `worker/device` with the most of that")]
    bound_share: Annotated[float, Meta(description="Of a step's time")]
    measured: Annotated[bool, Meta(description="False if typical figures stood in for some host or link")]


class Split(Struct):
    name: str
    devices: list[Portion]
    builds: Annotated[list[Build], Meta(description="In place of devices, if the source leaves a choice")] = []
    expected: Annotated[list[Expectation], Meta(description="For the builtin backend")] = []


class Move(Struct, rename={"source": "from", "target": "to"}):
    """`from` and `to` are `worker/device`. One of them is null for copies that are only added or dropped."""

    model: str
    source: str | None
    target: str | None
    experts: int
    bytes: int
    instances: int = 0


class Moves(Struct):
    moves: list[Move]
    dry_run: bool


class Verdict(Struct):
    checked: int
    faults: list[str]


class Body(Struct, kw_only=True, forbid_unknown_fields=True):
    """A request's body."""

    def given(self) -> dict[str, Any]:
        """The fields of a change that were not left out."""
        return {key: value for key, value in structs.asdict(self).items() if value is not UNSET}


class NewCluster(Body, kw_only=True):
    name: Name
    provider: Note = "bare-metal"


class ClusterChange(Body, kw_only=True):
    provider: Note | UnsetType = UNSET


class WorkerChange(Body, kw_only=True):
    cluster: Name | UnsetType = UNSET
    labels: Labels | UnsetType = UNSET
    maintenance: bool | UnsetType = UNSET
    proxy_mode: ProxyMode | UnsetType = UNSET


class InstanceChange(Body, kw_only=True):
    """An instance follows its model, so nothing of it can be set."""


class NewModel(Body, kw_only=True):
    source: Annotated[str, Meta(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
    name: Name | None = None
    aliases: Aliases = []
    cluster: Name = "default"
    backend: Backend = "builtin"
    backend_parameters: Parameters = []
    env: Variables = {}
    replicas: Replicas = 1
    expert_copies: Copies = 1
    worker_selector: Labels = {}
    max_context: Context | None = None
    kv_cache_bytes: Size | None = None
    chat_template: ChatTemplate | None = None
    speculation: Speculation = "auto"
    restart_on_error: bool = True
    dry_run: Annotated[bool, Meta(description="Answer with the memory split, and create nothing")] = False


class ModelChange(Body, kw_only=True):
    aliases: Aliases | UnsetType = UNSET
    cluster: Name | UnsetType = UNSET
    backend_parameters: Parameters | UnsetType = UNSET
    env: Variables | UnsetType = UNSET
    replicas: Replicas | UnsetType = UNSET
    expert_copies: Copies | UnsetType = UNSET
    worker_selector: Labels | UnsetType = UNSET
    max_context: Context | UnsetType | None = UNSET
    kv_cache_bytes: Size | UnsetType | None = UNSET
    chat_template: ChatTemplate | UnsetType | None = UNSET
    speculation: Speculation | UnsetType = UNSET
    restart_on_error: bool | UnsetType = UNSET


class NewKey(Body, kw_only=True):
    name: Name
    models: KeyModels | None = None
    expires_at: Moment | None = None
    max_concurrency: Limit | None = None
    tokens_per_day: Limit | None = None


class KeyChange(Body, kw_only=True):
    """A null lifts a limit."""

    models: KeyModels | UnsetType | None = UNSET
    expires_at: Moment | UnsetType | None = UNSET
    max_concurrency: Limit | UnsetType | None = UNSET
    tokens_per_day: Limit | UnsetType | None = UNSET


class Trial(Body, kw_only=True):
    dry_run: bool = False
