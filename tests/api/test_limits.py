"""Each limit in docs/api.md: input past it is refused, under a cap on memory and on CPU time."""

import contextlib
import http.client
import json
import resource
import struct

import psutil
import pytest

from gpud.checkpoint.shards import INDEX, SINGLE
from tests.support.checkpoints import altered
from tests.support.daemons import Daemons, wait_for
from tests.support.engines import FAKE, write_config

pytestmark = pytest.mark.slow
MIB = 2**20
ROOM, CPU_SECONDS = 768 * MIB, 10
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    config = write_config(folder / "gpud.toml", fake={"command": FAKE})
    with Daemons(folder) as made:
        daemon = made.start("solo", "--config", config, devices="cpu=1GiB", env={"MALLOC_ARENA_MAX": "1"})
        daemon.token = (daemon.folder / "admin.token").read_text().strip()
        daemon.deploy("mixtral")
        daemon.call("POST", "/v1/chat/completions", CHAT)
        process = psutil.Process(daemon.process.pid)
        process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms + ROOM,) * 2)
        yield daemon


@pytest.fixture
def refusal(capped):
    def ask(line, body=None, **options):
        process = psutil.Process(capped.process.pid)
        before = sum(process.cpu_times()[:2])
        reply = capped.request(*line.split(), body, **options)
        assert sum(process.cpu_times()[:2]) - before < CPU_SECONDS
        assert len(reply.content) < 10_000
        return f"{reply.status_code} {reply.json()['error']['message']}"

    yield ask
    capped.call("POST", "/v1/chat/completions", CHAT)


@pytest.mark.parametrize(
    ("body", "answer"),
    [
        (lambda: bytes(64 * MIB + 1), "413 POST /v1/completions: the body is larger than 64 MiB"),
        (lambda: b'{"prompt": [' + b"[]," * (2**21 + 1) + b"[]]}", "262144 lists and objects"),
        (lambda: b'{"prompt": [' + b'"ab",' * (12 * MIB) + b"0]}", "524288 strings"),
        (lambda: b'{"prompt": ' + b"[" * 100_000, "nested too deeply"),
        (lambda: b'{"prompt": [' + b"1," * 2**21 + b"1]}", "2097152 values"),
        (lambda: b'{"prompt": [' + b"2.47032822920623272088e-324," * 2**21 + b"1]}", "32768 decimal points"),
        (lambda: b'{"prompt": "' + b"a " * (30 * MIB) + b'"}', "this model's context is"),
        (lambda: b'{"seed": ' + b"9" * MIB + b"}", "100 digits"),
        (lambda: b'{"' + b"x" * (8 * MIB) + b'": 1}', "400 unknown field"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bodies(refusal, body, answer):
    assert answer in refusal("POST /v1/completions", data=body())


@pytest.mark.parametrize(
    ("line", "fields", "answer"),
    [
        ("POST /api/v1/keys", {"name": "x" * 129}, "length <= 128"),
        ("POST /api/v1/models", {"source": "x" * 4097}, "length <= 4096"),
        ("POST /api/v1/models", {"source": "/" + "x" * 4000}, "400 /xxx"),
        ("PATCH /api/v1/workers/solo", {"labels": {str(n): "" for n in range(65)}}, "length <= 64"),
        ("PATCH /api/v1/workers/solo", {"labels": {"a": "x" * 1025}}, "length <= 1024"),
        ("PATCH /api/v1/models/mixtral", {"replicas": 1025}, "<= 1024"),
        ("PATCH /api/v1/models/mixtral", {"expert_copies": 17}, "<= 16"),
        ("PATCH /api/v1/models/mixtral", {"env": {str(n): "" for n in range(65)}}, "length <= 64"),
        ("PATCH /api/v1/models/mixtral", {"backend_parameters": [""] * 257}, "length <= 256"),
        ("PATCH /api/v1/models/mixtral", {"backend_parameters": ["x" * 16385]}, "length <= 16384"),
        ("POST /api/v1/benchmarks", {"name": "b", "model": "mixtral", "total_requests": 100_001}, "<= 100000"),
        ("POST /api/v1/benchmarks", {"name": "b", "model": "mixtral", "request_rate": 100_001}, "<= 100000"),
        ("POST /api/v1/benchmarks", {"name": "b", "model": "mixtral", "max_concurrency": 100_001}, "<= 100000"),
        ("GET /api/v1/models?per_page=10001", None, "<= 10000"),
        ("GET /api/v1/events?wait=3601", None, "<= 3600"),
        ("GET /api/v1/events?limit=1001", None, "<= 1000"),
        (f"POST /api/v1/models/mixtral/layers/{'9' * 5000}/verify", None, "404"),
        (f"GET /healthz?{'x' * 2**18}", None, "431 request header fields too large"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_fields(refusal, line, fields, answer):
    assert answer in refusal(line, fields)


def sparse(path, start=b"", size=8 * 2**30):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
    return path


@pytest.mark.parametrize("name", ["config.json", INDEX, "tokenizer.json"])
def test_a_checkpoints_text_files(refusal, tmp_path, name):
    sparse((folder := altered(tmp_path / "model")) / name)
    assert f"{name}: it is larger than 100.0 MB" in refusal("POST /api/v1/models", {"source": str(folder)})


def test_a_safetensors_header(refusal, tmp_path):
    folder = altered(tmp_path / "model")
    header = json.dumps({"a": {"dtype": "F32", "shape": [9] * 3_000_000, "data_offsets": [0, 0]}}).encode()
    for start, cause in (
        (struct.pack("<Q", 10**8 + 1), "not a safe"),
        (struct.pack("<Q", len(header)) + header, "<= 32"),
    ):
        sparse(folder / SINGLE, start)
        assert cause in refusal("POST /api/v1/models", {"source": str(folder)})


@pytest.mark.parametrize(
    "header",
    [
        struct.pack("<Q", 2**60),  # of settings
        struct.pack("<QQI", 1, 0, 8) + struct.pack("<Q", 2**32),  # of bytes in a string
        struct.pack("<QQI", 1, 0, 9) + struct.pack("<IQ", 8, 2**24),  # of strings
        struct.pack("<QQI", 1, 0, 9) + struct.pack("<IQ", 12, 2**24),  # of numbers
        struct.pack("<QQI", 1, 0, 9) + struct.pack("<IQ", 9, 2**24),  # of lists
    ],
    ids=["settings", "bytes", "strings", "numbers", "lists"],
)
def test_a_gguf_header(refusal, tmp_path, header):
    path = sparse(tmp_path / "model.gguf", b"GGUF" + struct.pack("<IQ", 3, 0) + header)
    assert "GGUF header" in refusal("POST /api/v1/models", {"source": str(path), "backend": "fake"})


def test_a_dataset(refusal, capped):
    (folder := capped.folder / "datasets").mkdir(exist_ok=True)
    sparse(folder / "big.json")
    wish = {"name": "b", "model": "mixtral", "dataset": "sharegpt", "dataset_path": "big.json"}
    assert "larger than 2.00 GB" in refusal("POST /api/v1/benchmarks", wish)


def test_a_body_that_will_be_refused_is_stored_nowhere(capped):
    process, piece = psutil.Process(capped.process.pid), bytes(MIB)
    files, memory = len(process.open_files()), process.memory_info().rss
    callers = [("", 7, 401), ("wrong", 24, 401), ((capped.folder / "scrape.token").read_text().strip(), 24, 403)] * 4
    callers += [(capped.token, 65, 413)]
    with contextlib.ExitStack() as stack:
        connections = []
        for token, size, _ in callers:
            connection = http.client.HTTPConnection(capped.url.removeprefix("http://"), timeout=120)
            connections.append(stack.enter_context(contextlib.closing(connection)))
            headers = {"Authorization": f"Bearer {token}", "Content-Length": str(size * MIB + 1)}
            connection.request("POST", "/v1/completions", (piece for _ in range(size)), headers)
        wait_for(lambda: capped.get("/healthz").ok)
        assert len(process.open_files()) <= files and process.memory_info().rss < memory + 16 * MIB
        for connection, (*_, status) in zip(connections, callers, strict=True):
            connection.send(b" ")
            assert connection.getresponse().status == status


def test_chunks_are_for_callers_with_a_token(capped):
    def chunks(size):
        return iter([b" " * size, json.dumps(CHAT).encode()])

    assert capped.post("/v1/chat/completions", data=chunks(2 * MIB)).ok
    assert capped.post("/v1/chat/completions", data=chunks(1), headers={"Authorization": ""}).status_code == 401
    with contextlib.closing(http.client.HTTPConnection(capped.url.removeprefix("http://"), timeout=120)) as connection:
        connection.request("POST", "/v1/completions", headers={"Transfer-Encoding": "chunked"})
        connection.send(b"200000\r\n".ljust(MIB))
        assert "in chunks without a valid token" in json.load(connection.getresponse())["error"]["message"]
