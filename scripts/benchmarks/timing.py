"""Times requests as a client sees them."""

import random
import statistics
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from tests.support.daemons import Daemon


def token_times(daemon: Daemon, prompt: list[int], tokens: int) -> list[float]:
    """Seconds from the request to each token of the only model's streamed answer."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    began = time.perf_counter()
    with daemon.post("/v1/completions", body | {"stream": True, "return_token_ids": True}, stream=True) as reply:
        times = [time.perf_counter() - began for line in reply.iter_lines(chunk_size=None) if b'"token_ids"' in line]
    assert len(times) == tokens, f"{len(times)} of {tokens} tokens came, with status {reply.status_code}"
    return times


def fresh_prompt(length: int, vocab: int) -> list[int]:
    """Random tokens, as llama-bench uses. No two prompts share a start, so the KV cache has nothing to reuse."""
    return [random.randrange(vocab) for _ in range(length)]


def prefill_rate(daemon: Daemon, length: int, vocab: int) -> float:
    return length / token_times(daemon, fresh_prompt(length, vocab), 1)[0]


def decode_rate(daemon: Daemon, context: int, tokens: int, vocab: int, streams: int = 1) -> float:
    """Tokens a second over all streams, from the moment when each has had its first."""
    with ThreadPoolExecutor(streams) as pool:
        runs = list(pool.map(lambda _: token_times(daemon, fresh_prompt(context, vocab), tokens + 1), range(streams)))
    start = max(times[0] for times in runs)
    return sum(moment > start for times in runs for moment in times) / (max(times[-1] for times in runs) - start)


def spread(values: Iterable[float], digits: int = 1) -> str:
    ordered = sorted(values)
    return f"{statistics.median(ordered):.{digits}f} ({ordered[0]:.{digits}f} to {ordered[-1]:.{digits}f})"
