"""How the CPU time and peak memory of the parsers grow at ten times a large input. Linear growth is a ratio of 10."""

import json
import struct
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import flask

from gpud.api.http.json_bodies import parse_fields
from gpud.api.http.listing import page_of
from gpud.api.http.routing import read_fields
from gpud.api.inference.openai.dialects import ChatDialect
from gpud.bench.sharegpt import read_openings
from gpud.checkpoint.gguf.header import read_header
from gpud.checkpoint.shards import INDEX, read_tensors
from gpud.control.decide.rows import wall_time
from gpud.engine.sampling.sampler import Sampling
from gpud.protocol.records import Key

Job = Callable[[], object]
APP = flask.Flask("scaling")


def chat(count: int, _: Path) -> Job:
    call = {"id": "1", "function": {"name": "f", "arguments": '{"city": "Oslo"}'}}
    body = json.dumps({"messages": [{"role": "assistant", "content": "word " * 100, "tool_calls": [call]}] * count})

    def job() -> object:
        with APP.test_request_context(data=body):
            return ChatDialect().parse(parse_fields(read_fields()), Sampling())

    return job


def listing(count: int, _: Path) -> Job:
    keys = [
        Key(id=n, name=f"key-{n * 7919 % count}", created_at=wall_time(), updated_at=wall_time()) for n in range(count)
    ]

    def job() -> object:
        with APP.test_request_context("/?sort_by=-name&search=KEY"):
            return page_of(Key, keys)

    return job


def safetensors(count: int, folder: Path) -> Job:
    entries = {f"experts.{n}": {"dtype": "U8", "shape": [1], "data_offsets": [n, n + 1]} for n in range(count)}
    header = json.dumps(entries).encode()
    (folder / "shard").write_bytes(struct.pack("<Q", len(header)) + header + bytes(count))
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(entries, "shard")}))
    return lambda: read_tensors(folder)


def gguf(count: int, folder: Path) -> Job:
    start = b"GGUF" + struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 8, count)
    (path := folder / "model.gguf").write_bytes(start + (struct.pack("<Q", 5) + b"token") * count)
    return lambda: read_header(path)


def sharegpt(count: int, _: Path) -> Job:
    turns = [{"from": speaker, "value": "word " * 100} for speaker in ("human", "gpt")]
    data = (json.dumps({"conversations": turns}) + "\n").encode() * count
    return lambda: read_openings(data)


def measure(job: Job) -> tuple[float, int]:
    seconds = []
    for _ in range(3):
        began = time.process_time()
        job()
        seconds.append(time.process_time() - began)
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(seconds), peak


def main() -> None:
    print(f"{'input':12}{'items':>8}{'ms':>9}{'time x':>9}{'memory x':>10}")
    for make, count in ((chat, 1000), (listing, 10_000), (safetensors, 10_000), (gguf, 150_000), (sharegpt, 5000)):
        with tempfile.TemporaryDirectory() as folder:
            (seconds, peak), (longer, higher) = (measure(make(size, Path(folder))) for size in (count, 10 * count))
        print(f"{make.__name__:12}{count:8}{1000 * seconds:9.1f}{longer / seconds:9.1f}{higher / peak:10.1f}")


if __name__ == "__main__":
    main()
