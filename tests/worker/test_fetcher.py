"""Fetching from other workers that are sound, busy, lying, dying or hanging."""

import contextlib
import hashlib
import io
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gpud.dialer import Dialer
from gpud.errors import BadCheckpoint, NotFound, Unavailable
from gpud.protocol import wire
from gpud.protocol.weights import STOCK_PATH, Stock, WeightSource
from gpud.worker.weights import fetcher
from gpud.worker.weights.cache import WeightCache
from gpud.worker.weights.fetcher import Fetcher, Wanted
from gpud.worker.weights.supply import Supply

WEIGHTS = {f"expert.{number}": random.Random(number).randbytes(5000) for number in range(6)}
HASHES = {name: hashlib.sha256(data).hexdigest() for name, data in WEIGHTS.items()}


class Pool:
    """The controller's link, and workers that each have a manner of giving a weight."""

    def __init__(self):
        self.sources, self.asked, self.over = [], [], threading.Event()
        self.has_disk = self.is_there = True
        self.fetcher, self.stack = Fetcher(self, Dialer()), contextlib.ExitStack()

    def add(self, name, give, holds=WEIGHTS, **fields):
        pool = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                if self.path.startswith(STOCK_PATH):
                    return sound(self, wire.encode(Stock.of(False, map(HASHES.get, holds))))
                pool.asked.append(name)
                self.over = pool.over
                with contextlib.suppress(OSError):
                    give(self, WEIGHTS[self.path.split("/")[-2]])

            def log_message(self, *_):
                pass

        server = self.stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        self.stack.callback(server.shutdown)
        address = f"127.0.0.1:{server.server_port}"
        self.sources.append(WeightSource(id=len(self.sources) + 1, name=name, address=address, token="", **fields))

    def weight_sources(self, model):
        if not self.is_there:
            raise Unavailable("the controller is away")
        return self.sources

    def fetch(self, model, name, into):
        self.asked.append("controller")
        into.write(WEIGHTS[name])
        if not (self.has_disk and self.is_there):
            raise BadCheckpoint("the controller's disk is gone")

    def get(self, name):
        (into := io.BytesIO()).write(b"before")
        self.fetcher.fetch(Wanted(1, name, HASHES[name], len(WEIGHTS[name])), into)
        assert into.getvalue() == b"before" + WEIGHTS[name]


@pytest.fixture
def pool(monkeypatch):
    for patience in ("STOCK_SECONDS", "SILENCE_SECONDS", "PASS_OVER_SECONDS"):
        monkeypatch.setattr(fetcher, patience, 600)
    made = Pool()
    with made.stack:
        yield made
        made.over.set()


def sound(handler, data, status=200, sent=None):
    handler.send_response(status)
    handler.send_header("Content-Length", len(data))
    handler.end_headers()
    handler.wfile.write(data[:sent])


def refuse(status):
    return lambda handler, _: sound(handler, b'{"error": {"message": "no"}}', status)


def hang(handler, data):
    sound(handler, data, sent=100)
    handler.over.wait()


def trickle(handler, data):
    sound(handler, data, sent=0)
    while not handler.over.wait(0.01):
        handler.wfile.write(b"x")


def test_all_who_have_a_weight_give_at_once_and_the_controller_only_the_rest(pool):
    def together(handler, data):
        everybody.wait()
        sound(handler, data)

    everybody, shared = threading.Barrier(3, timeout=300), list(WEIGHTS)[:3]
    for name in "abc":
        pool.add(name, together, shared)
    pool.add("beside the controller", sound, with_controller=True)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(pool.get, [*shared, "expert.5"]))
    assert sorted(pool.asked) == ["a", "b", "c", "controller"]


@pytest.mark.parametrize(
    ("give", "cause"),
    [
        (lambda handler, data: sound(handler, data[::-1]), "do not have the hash"),
        (lambda handler, data: sound(handler, data * 2), "offers 10000 bytes"),
        (lambda handler, data: sound(handler, data, sent=100), "broke off"),
        (lambda handler, data: None, "did not answer"),
        (refuse(401), "no"),
        (hang, ""),
        (trickle, ""),
    ],
)
def test_a_worker_that_lies_dies_or_hangs_is_passed_over(pool, monkeypatch, caplog, give, cause):
    if give in (hang, trickle):
        monkeypatch.setattr(fetcher, "SILENCE_SECONDS", 0.1)
    pool.add("bad", give)
    pool.get("expert.0")
    pool.get("expert.1")
    assert [name for name in pool.asked if name != "bad"] == ["controller"] * 2 and pool.asked.count("bad") <= 1
    assert "worker bad is passed over" in caplog.text and cause in caplog.text


@pytest.mark.parametrize(("status", "expected"), [(429, "aaa"), (404, "a controller a")])
def test_one_that_is_busy_is_waited_for_and_one_that_has_evicted_a_weight_is_asked_for_others(pool, status, expected):
    manners = iter([refuse(status), sound, sound])
    pool.add("a", lambda *arguments: next(manners)(*arguments))
    pool.get("expert.0")
    pool.get("expert.1")
    assert "".join(pool.asked) == expected.replace(" ", "")


def test_without_the_controllers_disk_every_worker_is_tried_and_then_its_reason_is_given(pool):
    manners = iter([refuse(500), sound])
    pool.add("a", lambda *arguments: next(manners)(*arguments), ["expert.0", "expert.1"])
    pool.add("beside the controller", sound, ["expert.2"], with_controller=True)
    pool.get("expert.0")
    pool.has_disk = pool.is_there = False
    pool.get("expert.1")
    pool.get("expert.2")
    with pytest.raises(BadCheckpoint, match="disk is gone"):
        pool.get("expert.3")


def test_a_full_disk_is_not_held_against_the_giver(pool, caplog):
    pool.add("a", sound)
    with open("/dev/full", "wb", buffering=0) as into, pytest.raises(OSError, match="No space"):
        pool.fetcher.fetch(Wanted(1, "expert.0", HASHES["expert.0"], 5000), into)
    assert "passed over" not in caplog.text


def test_a_cached_weight_is_given_for_its_whole_hash_and_kept_meanwhile(tmp_path):
    cache, sha256 = WeightCache(tmp_path, 0), HASHES["expert.0"]
    supply = Supply(cache, lambda _: None)
    with contextlib.ExitStack() as lent:
        with cache.use(sha256, 5000, lambda into: into.write(WEIGHTS["expert.0"])):
            (mark,) = supply.stock(1).cached
            extent = lent.enter_context(supply.lend(1, "expert.0", sha256))
            for wrong in (mark, f"../{tmp_path.name}/{sha256}"):
                with pytest.raises(NotFound), supply.lend(1, "expert.0", wrong):
                    pass
        assert b"".join(extent.chunks()) == WEIGHTS["expert.0"]
    assert supply.stock(1) == Stock()
