"""The exchange: a worker sends a `Report`, and the controller answers with a `Reply` that may hold a new `Target`.

The reply also keeps the worker's `Directory` up to date, which has versions of its own.
"""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from gpud.errors import Conflict, Invalid
from gpud.protocol.certificates import CertificateRequest, IssuedCertificate
from gpud.protocol.directory import DirectoryUpdate
from gpud.protocol.expert_set import NONE, ExpertSet
from gpud.protocol.leadership import Leadership
from gpud.protocol.speeds import Cores, Measurements, PaceTarget

PROTOCOL = 2
DIGEST_HEADER = "X-Gpud-Sha256"
"""With a weight's bytes."""
FIRST_RESTART, LONGEST_RESTART = 1.0, 60.0
"""The controller's backoff for an instance that has failed, in seconds."""

_NAME_RULE = "a name of up to 128 letters, digits and . _ + - that starts with a letter or digit"
Name = Annotated[str, Meta(pattern=r"^[^\W_][\w.+-]*(?![\s\S])", max_length=128, description=_NAME_RULE)]
Labels = Annotated[
    dict[Annotated[str, Meta(min_length=1, max_length=128)], Annotated[str, Meta(max_length=1024)]], Meta(max_length=64)
]
Bytes = Annotated[int, Meta(ge=0, le=2**60)]
ProxyMode = Literal["direct", "tunnel"]
Format = Literal["safetensors", "gguf"]
OWN_BACKENDS = ("builtin", "experts")
"""Any other is an outside engine."""
T = TypeVar("T")


class DeviceInfo(Struct, frozen=True, kw_only=True):
    name: Annotated[str, Meta(pattern=r"^(cpu|cuda:[0-9]{1,3})$")]
    uuid: str = ""
    product: str = ""
    budget_bytes: Bytes
    failure: str = ""
    vendor: str = ""
    memory_bytes: Bytes = 0
    cores: int = 0
    driver: str = ""
    """The host's is its operating system."""
    speed: Bytes = 0
    """The bytes that it reads in a second: what a GPU's driver says, or a guess until a host is measured."""


class UcxEndpoint(Struct, frozen=True, kw_only=True):
    """Where a caller trades UCX addresses with a worker, over TCP, on the host of its channel."""

    port: Annotated[int, Meta(ge=1, le=65535)]
    ticket: bytes
    """Signs the addresses, since UCX trusts any that it is given."""


class Endpoint(Struct, frozen=True, kw_only=True):
    """How to reach a worker's expert channel."""

    address: Annotated[str, Meta(pattern=r"^tcp://[^\s/;]+:[0-9]+$")]
    """Of ZeroMQ, which every worker has."""
    encrypted: bool = True
    """Otherwise messages are only signed. While tokens are off they are neither."""
    ucx: UcxEndpoint | None = None


class BackendSpec(Struct, frozen=True, kw_only=True):
    """What the controller knows of an entry in a worker's config. The command line stays with the worker."""

    formats: tuple[Format, ...] = ("safetensors", "gguf")
    gpus: tuple[Annotated[int, Meta(ge=0)], ...] = (0, 1)
    overhead_bytes: Bytes = 0
    allow_parameters: tuple[str, ...] = ()
    allow_env: tuple[str, ...] = ()

    def arguments(self, parameters: Sequence[str], env: Mapping[str, str]) -> list[str]:
        """The parameters as they go on the command line. Raises unless the entry allows them, and the variables."""
        for name, text in env.items():
            if name not in self.allow_env:
                shown = name.partition("=")[0][:64]
                raise Invalid(f"env: {shown!r} is not allowed; the entry allows {_listed(self.allow_env)}")
            if "\0" in text:
                raise Invalid(f"env: the value of {name} has a NUL character")
        takes_value = {entry.split()[0]: len(entry.split()) > 1 for entry in self.allow_parameters}
        arguments, words = [], iter(parameters)
        for word in words:
            flag, joined, value = word.partition("=")
            if flag not in takes_value:
                allowed = _listed(self.allow_parameters)
                hint = "; give a flag and its value as two items, or as FLAG=VALUE" if " " in flag else ""
                raise Invalid(f"backend_parameters: {flag[:64]!r} is not allowed; the entry allows {allowed}{hint}")
            arguments.append(flag)
            if takes_value[flag]:
                value = value if joined else next(words, "")
                # An engine may read `-x` as another flag, and `@x` as a file of more flags.
                if not re.fullmatch(r"-[0-9]+(\.[0-9]+)?|[^-@\s\x00][^\x00]*", value):
                    raise Invalid(f"backend_parameters: {flag} needs a value, which may not begin with - or @")
                arguments.append(value)
            elif joined:
                raise Invalid(f"backend_parameters: {flag} takes no value")
        return arguments


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names) or "none"


class WorkerInfo(Struct, frozen=True, kw_only=True):
    """What stays the same while a worker's process lives."""

    name: Name
    cluster: Name = "default"
    labels: Labels = {}
    proxy_mode: ProxyMode = "direct"
    version: str
    address: str
    metrics_port: int | None = None
    """Of `metrics_listen`, if whoever reaches `address` can reach that too."""
    endpoint: Endpoint
    guarded: bool = False
    """Whether the worker wants tokens, whatever the controller does."""
    devices: list[DeviceInfo]
    chosen_devices: bool = False
    """The devices were named in the settings, so one that is left out is not missing."""
    machine: DeviceInfo | None = None
    """Its CPU, memory and system, also when `cpu` is not offered."""
    cores: Cores | None = None
    backends: dict[Name, BackendSpec] = {}


class ExpertStatus(Struct, frozen=True, kw_only=True):
    """One model's experts on one device."""

    model: int
    device: str
    loaded: ExpertSet = NONE
    loading: int = 0
    failed: ExpertSet = NONE
    failure: str = ""
    wrong_copies: int = 0
    """How many of the model's experts this worker has dropped so far, because their bytes were wrong."""


class InstanceReport(Struct, frozen=True, kw_only=True):
    id: int
    attempt: int
    state: Literal["starting", "running", "error"]
    message: str = ""
    idle: bool = False
    """Asked to retire, and has no request left."""
    streaming: bool = False
    """A coordinator is passing on one of its streams."""
    version: str = ""
    command: list[str] = []
    port: int | None = None
    """These three are an outside engine's."""


class Status(Struct, frozen=True, kw_only=True):
    holdings: list[ExpertStatus] = []
    instances: list[InstanceReport] = []
    used_bytes: dict[str, int] = {}
    measurements: Measurements | None = None
    """None until a target has asked for them."""


class Report(Struct, frozen=True, kw_only=True):
    protocol: int = PROTOCOL
    boot: str
    """Random, and new with each process."""
    serial: int = 0
    """Counts this process's reports from 1, so that one that was overtaken is known."""
    target_version: str = ""
    directory_version: str = ""
    introduction: WorkerInfo | None = None
    status: Status | None = None
    """Both are left out once the controller has them."""
    suspects: list[int] = []
    """Workers that this one's routers cannot reach."""
    unanswered: list[int] = []
    """Workers that have failed a request which this one passed on, since the last report."""
    tokens: dict[int, dict[int, int]] = {}
    """By model and expert number: the tokens routed since the last report."""
    certificate_request: CertificateRequest | None = None
    stopping: bool = False
    """It finishes its open requests, and then says goodbye."""
    goodbye: bool = False


class Peer(Struct, frozen=True, cache_hash=True, kw_only=True):
    """A worker as one caller sees it."""

    id: int
    name: str
    boot: str
    endpoint: Endpoint
    key: bytes = b""
    """Encrypts and signs the messages between these two. Empty while tokens are off."""
    speed: int = 1
    """Of its fastest device."""
    cpu_only: bool = False
    """It has no GPU, so a caller knows how its kernels round their inputs."""


class InstanceTarget(Struct, frozen=True, kw_only=True):
    id: int
    name: str
    attempt: int
    """A higher one restarts the instance."""
    device: str
    context: int
    kv_pages: int
    step_tokens: int
    claim_bytes: int
    mtp: bool = False
    """Whether that has room for the checkpoint's multi-token head."""
    retiring: bool = False
    others: tuple[str, ...] = ()
    """An outside engine's further GPUs. `claim_bytes` is for each device."""


class EngineTarget(Struct, frozen=True, kw_only=True):
    """What a worker needs to run a model under an outside engine, beside its own entry for that."""

    backend: str
    parameters: list[str]
    env: dict[str, str]
    format: Format
    files: dict[str, tuple[int, int]]
    """The size and modification time of each, by its path in the model's folder."""
    entry: str
    """The one that the engine is pointed at. Empty for the folder itself."""
    restart_on_error: bool


class ModelTarget(Struct, frozen=True, kw_only=True):
    id: int
    name: str
    aliases: list[str] = []
    fingerprint: str
    folder: str
    experts: dict[str, ExpertSet] = {}
    """By device."""
    instances: list[InstanceTarget] = []
    routes: dict[int, ExpertSet] = {}
    """What the other workers can serve, by their ids."""
    pace: PaceTarget | None = None
    wrong_copies: int = 0
    """The sum of all that are reported. When it changes, instances reuse no prefix that they have cached."""
    chat_template: str | None = None
    """In place of the checkpoint's, for the instances that start from now on."""
    drafts: bool = True
    """Whether its instances check drafted tokens. Those that run follow a change."""
    engine: EngineTarget | None = None
    removed: bool = False
    """It only finishes its requests, and another model may have its name."""


class KeyLimits(Struct, frozen=True, kw_only=True):
    """What an API key may do. None sets no limit."""

    name: str
    models: list[str] | None = None
    expires_at: datetime | None = None
    max_concurrency: int | None = None
    tokens_per_day: int | None = None

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= datetime.now(UTC)

    @property
    def is_metered(self) -> bool:
        """Whether its limits depend on what it has used."""
        return self.max_concurrency is not None or self.tokens_per_day is not None

    def permits(self, *names: str) -> bool:
        """`names` all stand for one model."""
        return self.models is None or any(name in self.models for name in names)


class Credentials(Struct, frozen=True, kw_only=True):
    """What a daemon needs to judge callers without asking the controller. Tokens appear only as hashes."""

    guarded: bool = False
    roles: dict[str, str] = {}
    """A token's `lookup_hash` -> its role."""
    keys: dict[str, KeyLimits] = {}
    """Of the API keys among those, by hash."""
    trusted: list[tuple[str, str]] = []
    """A coordinator's network, and the model that it may ask without a token."""
    coordinated: list[str] = []
    """The models that a coordinator follows."""
    serial: int = 0
    """Of two sets of `roles` and `keys`, the one with the higher serial is the newer."""
    own: list[str] = []
    """The hashes among `roles` that are valid only at this worker."""
    neighbours: dict[int, str] = {}
    """By id, the addresses of the workers that it asks for newer keys while the controller is away."""
    seals: dict[int, str] = {}
    """By worker: the controller's proof that these keys and this serial are its own. See seals.py."""
    stored_hashes: list[str] = []
    """Among controllers only: each token's `token_hash`, with which they prove themselves. See tls.py."""
    rehashed: bool = False
    """A target that release 0.1.0 stored lacks this, and has each `token_hash` in `roles`."""


class Target(Struct, frozen=True, kw_only=True):
    version: str = ""
    worker_id: int = 0
    models: list[ModelTarget] = []
    peers: list[Peer] = []
    lost: list[int] = []
    """Workers that held some of these models' experts."""
    callers: list[int] = []
    """The workers that may call this one's channel. The controller always may."""
    surveyed: list[Peer] | None = None
    """Unless None, it is to measure its host, and its links to these and to its peers."""
    channel_secret: bytes = b""
    credentials: Credentials = Credentials()
    benchmarks: list[int] = []
    """The ids of those that it is to run, in order."""


class Reply(Struct, frozen=True, kw_only=True):
    interval: float
    target: Target | None = None
    directory: DirectoryUpdate | None = None
    """For both, None means no change."""
    certificate: IssuedCertificate | None = None
    resend: bool = False
    """The controller lacks the introduction or the status."""
    leadership: Leadership | None = None
    """None from a controller that is the only one."""


class Enrolment(Struct, frozen=True, kw_only=True):
    protocol: int = PROTOCOL
    identity: Annotated[str, Meta(min_length=16, max_length=128)]
    """Random, and kept in the worker's data folder."""
    boot: str
    introduction: WorkerInfo


class Admission(Struct, frozen=True, kw_only=True):
    credential: str


class _Versioned(Struct):
    protocol: int = PROTOCOL


def check_protocol(theirs: int) -> None:
    if theirs != PROTOCOL:
        raise Conflict(f"the sender speaks protocol {theirs} and the receiver {PROTOCOL}; run matching gpud releases")


def encode(message: object) -> bytes:
    return msgspec.json.encode(message, enc_hook=lambda experts: format(experts.bits, "x"))


def decode(data: bytes | str, kind: type[T]) -> T:
    try:
        if kind in (Report, Enrolment):  # before the other fields, which another version may name differently
            check_protocol(msgspec.json.decode(data, type=_Versioned).protocol)
        return msgspec.json.decode(data, type=kind, dec_hook=decode_expert_set)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Invalid(str(error)) from None


def decode_expert_set(_: type, text: Any) -> ExpertSet:
    if (bits := int(text, 16)) < 0:
        raise ValueError("a set of experts cannot be negative")
    return ExpertSet(bits)
