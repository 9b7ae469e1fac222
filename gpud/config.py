"""The daemon's settings. Flags beat GPUD_* variables, which beat the TOML file. conf/gpud.toml explains each."""

import contextlib
import difflib
import ipaddress
import os
import re
import socket
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from gpud.errors import Invalid
from gpud.files import read_text, user_path
from gpud.protocol.validation import read_setting
from gpud.protocol.wire import OWN_BACKENDS, BackendSpec, Format, Labels, Name, ProxyMode
from gpud.sizes import parse_size

DEFAULT_LISTEN = "127.0.0.1:8620"
Seconds = Annotated[float, Meta(ge=0, le=86400)]
Route = Annotated[str, Meta(pattern=r"^/[!-~]*$", description="a path without spaces, such as /health")]
Variable = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", description="a variable's name, such as API_KEY")]
Flag = Annotated[str, Meta(pattern=r"^-[^\s=]+( \S+)?$", description="a flag, or one with a space and its value")]
PLACEHOLDER = re.compile(r"{(\w+)}")
PLACEHOLDERS = (
    *("path", "port", "socket", "name", "devices", "gpus", "threads"),
    *("context", "kv_tokens", "slots", "slots_context", "memory_fraction"),
)
PARTIAL_KEYS = ("VLLM_API_KEY",)
"""Variables for a key that leaves some of an engine's inference routes open."""


class Backend(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An outside engine. docs/engines.md explains each field."""

    command: Annotated[list[str], Meta(min_length=1)]
    health: Route = "/health"
    version_route: Route | None = None
    version_field: str = "version"
    key_variable: Variable | None = None
    private_network: bool | None = None
    env: dict[Variable, str] = {}
    formats: Annotated[tuple[Format, ...], Meta(min_length=1)] = ("safetensors", "gguf")
    gpus: Annotated[tuple[Annotated[int, Meta(ge=0, le=64)], ...], Meta(min_length=1)] = (0, 1)
    overhead: str | int = "512MiB"
    allow_parameters: tuple[Flag, ...] = ()
    allow_env: tuple[Variable, ...] = ()
    start_seconds: Seconds = 1800.0
    hang_seconds: Seconds = 120.0

    def check(self, name: str) -> None:
        used = self.placeholders
        if name in OWN_BACKENDS:
            raise Invalid(f"backends: {name} is one of gpud's own; choose another name")
        if unknown := sorted(used - set(PLACEHOLDERS)):
            raise Invalid(f"backends.{name}: {{{unknown[0]}}} is unknown; there are {', '.join(PLACEHOLDERS)}")
        if "path" not in used:
            raise Invalid(f"backends.{name}: the command needs the placeholder {{path}}")
        if ("port" in used) == ("socket" in used):
            raise Invalid(f"backends.{name}: the command needs the placeholder {{port}} or {{socket}}, but not both")
        if taken := sorted({self.key_variable, "CUDA_VISIBLE_DEVICES"} & {*self.env, *self.allow_env}, key=str):
            raise Invalid(f"backends.{name}: gpud sets {taken[0]} itself, so it cannot be in env or allow_env")
        _size(f"backends.{name}.overhead", self.overhead)

    @property
    def placeholders(self) -> set[str]:
        return {found for text in (*self.command, *self.env.values()) for found in PLACEHOLDER.findall(text)}

    @property
    def needs_own_network(self) -> bool:
        """Every user of the machine can reach a port on its loopback, so by default only a guarded one may be there."""
        if self.private_network is not None:
            return self.private_network
        guarded = self.key_variable and self.key_variable not in PARTIAL_KEYS
        return "port" in self.placeholders and not guarded

    @property
    def offer(self) -> BackendSpec:
        return BackendSpec(
            formats=self.formats,
            gpus=self.gpus,
            overhead_bytes=parse_size(self.overhead),
            allow_parameters=self.allow_parameters,
            allow_env=self.allow_env,
        )


class Coordinator(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    url: str
    model: str = ""
    generation: Literal[1, 2, 3] = 2
    key_file: str = ""
    allow_from: tuple[str, ...] = ()
    probe_seconds: Annotated[float, Meta(ge=0.05, le=3600)] = 1.0
    set_seconds: Seconds = 3.0

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(base_url(self.url))
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query
        except ValueError:
            usable = False
        if not usable or parts.username:
            raise Invalid("coordinator: the URL must be like http://HOST:PORT, with no user name or query")
        if self.key_file and self.generation != 3:
            raise Invalid(f"coordinator {self.url}: only generation 3 takes a key")
        for network in self.allow_from:
            try:
                ipaddress.ip_network(network)
            except ValueError as error:
                raise Invalid(f"coordinator {self.url}: allow_from: {error}") from None


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    listen: str = DEFAULT_LISTEN
    data_dir: str = ""
    model: str = ""
    require_token: bool = False
    tls_cert: str = ""
    tls_key: str = ""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"
    metrics_listen: str = ""
    max_events: Annotated[int, Meta(ge=10, le=10**7)] = 100_000
    datasets_dir: str = ""

    worker: bool = True
    name: Name | None = None
    devices: list[str] = []
    cpu_threads: Annotated[int, Meta(ge=0, le=1024)] = 0
    cpu_bf16_prefill: bool = False
    max_loads: Annotated[int, Meta(ge=1, le=1024)] = 64
    max_batch: Annotated[int, Meta(ge=1, le=256)] = 64
    max_requests: Annotated[int, Meta(ge=1, le=4096)] = 256

    etcd: str = ""
    etcd_ca: str = ""
    etcd_cert: str = ""
    etcd_key: str = ""

    join: str = ""
    token_file: str = ""
    advertise: str = ""
    cluster: Name = "default"
    labels: Labels = {}
    proxy_mode: ProxyMode = "direct"
    channel: Literal["zeromq", "ucx"] = "zeromq"
    channel_port: Annotated[int, Meta(ge=0, le=65535)] = 0
    encrypt_channel: bool = True
    local_weights: bool = True
    weight_cache: str | int = "100GB"
    backends: dict[Name, Backend] = {}

    heartbeat_seconds: Annotated[float, Meta(ge=0.05, le=3600)] = 1.0
    missed_heartbeats: Annotated[int, Meta(ge=2, le=1000)] = 5
    grace_seconds: Seconds = 10.0
    heal_seconds: Seconds = 30.0
    drain_seconds: Seconds = 120.0
    stop_seconds: Seconds = 30.0
    settle_seconds: Seconds = 30.0

    coordinator: str = ""
    coordinators: list[Coordinator] = []

    def __post_init__(self) -> None:
        _ = self.address, self.metrics_address, self.budgets, _size("weight_cache", self.weight_cache)
        for name, backend in self.backends.items():
            backend.check(name)
        if self.join and not self.worker:
            raise Invalid("`join` runs a worker alone, so it cannot go with --no-worker")
        if self.join and self.etcd:
            raise Invalid("`join` runs a worker alone, and `etcd` a controller; only controllers speak to etcd")
        self._check_etcd()
        if self.join and not self.join_urls:
            raise Invalid(f"join: {self.join!r} names no controller")
        if self.tls_key and not self.tls_cert:
            raise Invalid("`tls_key` needs `tls_cert`, the certificate whose key it is")
        if self.join and self.model:
            raise Invalid("a worker that joins deploys nothing; run `gpud deploy` against its controller")
        urls = [base_url(coordinator.url) for coordinator in self.all_coordinators]
        if self.join and urls:
            raise Invalid("only a controller speaks to coordinators, so they cannot go with `join`")
        if len(set(urls)) < len(urls):
            raise Invalid("a coordinator is named twice; each serves one model")

    def _check_etcd(self) -> None:
        urls = self.etcd_urls
        if self.etcd and not (urls and all(map(_is_plain_url, urls))):
            raise Invalid(
                "etcd: each URL must be like http://HOST:2379 or https://HOST:2379, with no user name or path"
            )
        if any(url.startswith("http://") for url in urls) and (self.etcd_ca or self.etcd_cert):
            raise Invalid("etcd: with etcd_ca or etcd_cert, each URL must start with https://")
        if self.etcd_key and not self.etcd_cert:
            raise Invalid("etcd_key needs etcd_cert")

    @property
    def etcd_urls(self) -> list[str]:
        return _urls(self.etcd)

    @property
    def join_urls(self) -> list[str]:
        return _urls(self.join)

    @property
    def may_outlive_controller(self) -> bool:
        """Whether its worker can be led by another process, and so has to be able to serve while that is away."""
        return bool(self.join or self.etcd)

    @property
    def address(self) -> tuple[str, int]:
        return _address("listen", self.listen)

    @property
    def metrics_address(self) -> tuple[str, int] | None:
        return _address("metrics_listen", self.metrics_listen) if self.metrics_listen else None

    @property
    def all_coordinators(self) -> list[Coordinator]:
        return [Coordinator(url=self.coordinator), *self.coordinators] if self.coordinator else self.coordinators

    @property
    def guarded(self) -> bool:
        """Whether callers need tokens."""
        return self.require_token or bool(self.backends) or not is_loopback(self.address[0])

    @property
    def folder(self) -> Path:
        return user_path(self.data_dir).absolute() if self.data_dir else default_data_dir()

    @property
    def datasets_folder(self) -> Path:
        return user_path(self.datasets_dir).absolute() if self.datasets_dir else self.folder / "datasets"

    @property
    def worker_name(self) -> str:
        return self.name or socket.gethostname()

    @property
    def budgets(self) -> dict[str, int | None]:
        """The devices that were named. None leaves the budget to gpud."""
        budgets: dict[str, int | None] = {}
        for entry in self.devices:
            name, sized, size = (part.strip() for part in entry.partition("="))
            name = {"cuda": "cuda:0"}.get(name.lower(), name.lower())
            if not re.fullmatch(r"cpu|cuda:(0|[1-9][0-9]{0,2})", name):
                raise Invalid(f"devices: {entry!r} is not a device; write cpu, cuda:0 or cpu=4GiB")
            if name in budgets:
                raise Invalid(f"devices: {name} is named twice")
            budgets[name] = _size("devices", size) if sized else None
        return budgets


def default_data_dir() -> Path:
    return user_path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "gpud-moe"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def join_host(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def base_url(text: str) -> str:
    """With a scheme, and without a slash at its end."""
    return (text.strip() if "://" in text else f"http://{text.strip()}").rstrip("/")


def load_settings(file: str | None, environment: Mapping[str, str], flags: Mapping[str, Any]) -> Settings:
    values = (_from_file(user_path(file)) if file else {}) | _from_environment(environment) | dict(flags)
    settings: Settings = read_setting(values, Settings)
    return settings


def _urls(text: str) -> list[str]:
    return list(dict.fromkeys(base_url(entry) for entry in text.split(",") if entry.strip()))


def _is_plain_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_host = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return False
    return bool(has_host) and "@" not in url and not (parts.path or parts.query or parts.fragment)


def _address(setting: str, text: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit("//" + text.strip())
        if parts.hostname and parts.port is not None and not parts.path and "@" not in text:
            return "127.0.0.1" if parts.hostname == "localhost" else parts.hostname, parts.port
    raise Invalid(f"{setting}: {text!r} is not HOST:PORT, such as 127.0.0.1:8620 or [::1]:8620")


def _size(setting: str, value: str | int) -> int:
    try:
        count = parse_size(value)
    except Invalid as error:
        raise Invalid(f"{setting}: {error}") from None
    if 0 < count < 1024 and str(value).strip().isdigit():
        raise Invalid(f"{setting}: {value} would be so many bytes; add a unit, as in {value}GiB")
    return count


def _from_file(path: Path) -> dict[str, Any]:
    text = ""
    try:
        values = tomllib.loads(text := read_text(path))
    except (OSError, Invalid, ValueError, RecursionError) as error:
        pasted = "; the file has no-break spaces or curly quotes" if re.search("[\xa0\u201c\u201d]", text) else ""
        raise Invalid(f"{path}: {error}{pasted}") from None
    for key in values.keys() - Settings.__struct_fields__:
        close = difflib.get_close_matches(key.lower(), Settings.__struct_fields__, 1)
        raise Invalid(f"{path}: unknown setting `{key}`" + (f"; did you mean `{close[0]}`?" if close else ""))
    return values


def _from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for variable, given in environment.items():
        key, text = variable.removeprefix("GPUD_").lower(), given.strip()
        entries = [entry.strip() for entry in text.split(",") if entry.strip()]
        if not variable.startswith("GPUD_") or not text:
            continue
        if key == "devices":
            values[key] = entries
        elif key == "labels":
            if wrong := [pair for pair in entries if "=" not in pair]:
                raise Invalid(f"{variable}: {wrong[0]!r} is not LABEL=VALUE")
            values[key] = {name.strip(): value.strip() for name, _, value in (pair.partition("=") for pair in entries)}
        elif key in Settings.__struct_fields__:
            values[key] = text
        elif close := difflib.get_close_matches(key, Settings.__struct_fields__, 1, 0.8):
            raise Invalid(f"unknown variable {variable}; did you mean GPUD_{close[0].upper()}?")
    return values
