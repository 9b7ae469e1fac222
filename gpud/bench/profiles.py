"""Named loads, and the checks on a load that need no run."""

import re
from typing import Any, NamedTuple

from gpud.bench.records import NewBenchmark
from gpud.errors import Invalid

SLOWEST_PREFILL = 20
"""Tokens a second. The default timeout leaves time to read a prompt at this pace."""


class Profile(NamedTuple):
    input_tokens: int
    output_tokens: int
    request_rate: float
    max_concurrency: int | None
    total_requests: int


PROFILES = {
    "custom": Profile(128, 128, 10, None, 100),
    "latency": Profile(128, 128, 1, 1, 20),
    "throughput": Profile(1024, 128, 1000, 64, 256),
    "long_context": Profile(16384, 128, 1, 1, 4),
}


def fill_load(wish: NewBenchmark, context: int | None) -> dict[str, Any]:
    """The fields of a benchmark that say what it sends. `context` is None where only the engine knows it."""
    name = re.sub("[ -]", "_", wish.profile.lower())
    if name not in PROFILES:
        raise Invalid(f"profile: there is none named {wish.profile!r}; choose among {', '.join(PROFILES)}")
    profile, dataset = PROFILES[name], wish.dataset or ("sharegpt" if wish.dataset_path else "random")
    if dataset == "sharegpt" and not wish.dataset_path:
        raise Invalid("the sharegpt dataset needs dataset_path: a file in the controller's datasets folder")
    if dataset == "random" and wish.dataset_path:
        raise Invalid("dataset_path goes only with the sharegpt dataset")

    read, written = wish.input_tokens, wish.output_tokens
    if context and (read or 1) + (written or 1) > context:
        given = " and ".join(f"{key} is {n}" for key, n in (("input_tokens", read), ("output_tokens", written)) if n)
        raise Invalid(f"{given}, but the context of {wish.model} is {context} tokens, for prompt and answer together")
    if dataset == "random":
        room = context or 2**31
        written = written or min(profile.output_tokens, room - read if read else room // 2)
        read = read or min(profile.input_tokens, room - written)
    return {
        "profile": name,
        "dataset": dataset,
        "dataset_path": wish.dataset_path,
        "input_tokens": read,
        "output_tokens": written,
        "seed": wish.seed,
        "arrival": wish.arrival,
        "request_rate": float(wish.request_rate or profile.request_rate),
        "max_concurrency": wish.max_concurrency or profile.max_concurrency,
        "total_requests": wish.total_requests or profile.total_requests,
        "timeout_seconds": float(wish.timeout_seconds or 60 + (read or 0) // SLOWEST_PREFILL),
    }
