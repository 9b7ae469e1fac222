"""The records of /api/v1/benchmarks. docs/benchmarks.md defines each figure."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from gpud.protocol.records import Body, InstanceState, Record
from gpud.protocol.wire import Name

BenchmarkState = Literal["pending", "queued", "running", "completed", "stopped", "error", "unreachable"]
ACTIVE = ("pending", "queued", "running", "unreachable")
Dataset = Literal["random", "sharegpt"]
Arrival = Literal["even", "poisson"]
Description = Annotated[str, Meta(max_length=4096)]
Tokens = Annotated[int, Meta(ge=1, le=2**24)]


class InstanceSnapshot(Struct, kw_only=True):
    name: str
    state: InstanceState
    state_message: str
    worker: str
    source: str
    resolved_path: str
    backend: str
    backend_version: str
    backend_parameters: list[str]
    command: list[str]
    env: Annotated[list[str], Meta(description="Names only")]
    max_context: int | None
    claim_bytes: int
    ports: list[int]
    devices: Annotated[list[str], Meta(description="As worker/device: its own, then those that hold its experts")]
    subordinate_workers: list[str]


class WorkerSnapshot(Struct, kw_only=True):
    name: str
    version: str
    cpu: str
    cpu_cores: int
    memory_bytes: int
    os: str


class GpuSnapshot(Struct, kw_only=True):
    worker: str
    device: str
    name: str
    vendor: str
    memory_bytes: int
    cores: int
    driver: str


class Snapshot(Struct):
    instances: list[InstanceSnapshot]
    workers: list[WorkerSnapshot]
    gpus: list[GpuSnapshot]


class RequestRecord(Struct, kw_only=True):
    """Times are in seconds since the first request was due."""

    status: Literal["successful", "errored", "incomplete"] = "incomplete"
    error: str = ""
    scheduled_at: float
    released_at: Annotated[float, Meta(description="Later than scheduled_at if it waited for max_concurrency")]
    sent_at: float
    first_token_at: float | None = None
    last_token_at: float | None = None
    ended_at: float = 0.0
    max_tokens: int
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0


class RawMetrics(Struct):
    requests: list[RequestRecord]


class Benchmark(Record, kw_only=True):
    state: BenchmarkState
    description: str
    cluster: str
    model: str
    instance: str
    worker: str
    profile: str
    dataset: Dataset
    dataset_path: str | None
    input_tokens: int | None
    output_tokens: int | None
    seed: int
    arrival: Arrival
    request_rate: float
    max_concurrency: int | None
    total_requests: int
    timeout_seconds: float
    progress: Annotated[float, Meta(description="The share of its requests that have ended, from 0 to 1")] = 0.0
    pid: int | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None
    snapshot: Snapshot | None = None
    gpu_summary: str | None = None
    gpu_vendor_summary: str | None = None

    requests_per_second_mean: float | None = None
    tokens_per_second_mean: float | None = None
    input_tokens_per_second_mean: float | None = None
    output_tokens_per_second_mean: float | None = None
    request_latency_mean: float | None = None
    request_latency_p50: float | None = None
    request_latency_p95: float | None = None
    request_latency_p99: float | None = None
    time_to_first_token_mean: float | None = None
    time_to_first_token_p50: float | None = None
    time_to_first_token_p95: float | None = None
    time_to_first_token_p99: float | None = None
    time_per_output_token_mean: float | None = None
    time_per_output_token_p50: float | None = None
    time_per_output_token_p95: float | None = None
    time_per_output_token_p99: float | None = None
    inter_token_latency_mean: float | None = None
    inter_token_latency_p50: float | None = None
    inter_token_latency_p95: float | None = None
    inter_token_latency_p99: float | None = None
    request_concurrency_mean: float | None = None
    request_concurrency_max: int | None = None
    request_total: int | None = None
    request_successful: int | None = None
    request_errored: int | None = None
    request_incomplete: int | None = None
    request_held: int | None = None
    request_late: int | None = None
    schedule_lag_max: float | None = None
    duration: float | None = None
    draft_tokens: int | None = None
    draft_acceptance: Annotated[float | None, Meta(description="The share of those that were right")] = None


RESULTS = Benchmark.__struct_fields__[Benchmark.__struct_fields__.index("requests_per_second_mean") :]
Results = dict[str, int | float | None]


class WholeBenchmark(Benchmark, kw_only=True):
    raw_metrics: RawMetrics | None = None


class NewBenchmark(Body, kw_only=True):
    """What is left out comes from the profile."""

    name: Name
    model: Name
    description: Description = ""
    cluster: Name | None = None
    worker: Name | None = None
    instance: Annotated[str, Meta(max_length=256)] | None = None
    profile: Annotated[str, Meta(max_length=64, description="custom, latency, throughput or long_context")] = "custom"
    dataset: Dataset | None = None
    dataset_path: Annotated[str, Meta(min_length=1, max_length=1024, pattern=r"^[^\x00]*$")] | None = None
    input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    seed: Annotated[int, Meta(ge=0, le=2**53)] = 0
    arrival: Arrival = "even"
    request_rate: Annotated[float, Meta(ge=0.001, le=100_000)] | None = None
    max_concurrency: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    total_requests: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    timeout_seconds: Annotated[float, Meta(ge=0.1, le=86400)] | None = None


class BenchmarkChange(Body, kw_only=True):
    name: Name | UnsetType = UNSET
    description: Description | UnsetType = UNSET
