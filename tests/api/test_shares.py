"""How callers share places, memory and the interpreter."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

from gpud.api.app import _routes
from gpud.api.http.access import Access
from gpud.api.http.quota import Holding, Quota
from gpud.api.http.request_limit import RequestLimit
from gpud.api.http.server import HEALTH_CHECKS, _Threads
from gpud.api.http.turns import BURST_SECONDS, RECENT_SECONDS, SHARE, InterpreterTurns
from gpud.api.inference import forward
from gpud.api.inference.whole import WholeReply
from gpud.engine.generation import Delta
from gpud.engine.sampling.sampler import SampledToken
from gpud.engine.text.events import Content, Reasoning, ToolCall
from gpud.errors import Busy
from gpud.tokens import INFER
from tests.support.daemons import wait_for
from tests.support.routes import accounts_for


def test_greedy_callers_leave_room_for_a_newcomer_and_end_up_equal():
    quota = Quota(60)
    held = {caller: sum(quota.take(caller, 1) for _ in range(200)) for caller in "abc"}
    assert held == {"a": 60, "b": 30, "c": 15}
    for _ in range(100):
        for caller in held:
            quota.give_back(caller, 1)
            held[caller] += sum(quota.take(caller, 1) for _ in range(3)) - 1
    assert all(29 <= count <= 31 for count in held.values()) and quota.take("d", 1)


def test_a_caller_rests_once_it_has_had_its_share_of_the_interpreter():
    clocks, rests = SimpleNamespace(wall=0.0, cpu=0.0), []

    def sleep(seconds):
        rests.append(seconds)
        clocks.wall += seconds

    def work(caller, seconds):
        with turns.take(caller):
            clocks.wall, clocks.cpu = clocks.wall + seconds, clocks.cpu + seconds

    turns = InterpreterTurns(lambda: clocks.wall, lambda: clocks.cpu, sleep)
    for caller, seconds in [("heavy", 1)] * 3 + [("light", BURST_SECONDS / 100)] * 100:
        work(caller, seconds)
    assert not rests  # one was alone, and the other within its burst
    began = clocks.wall
    with turns.open_work("light"):  # such as a stream, which takes no turns
        for _ in range(100):
            work("heavy", 1)
    assert 100 / (clocks.wall - began) == pytest.approx(SHARE, rel=0.05)
    rests.clear()
    work("light", 0.001)
    assert not rests
    for _ in range(100):  # the other has left, so the rests end
        work("heavy", 1)
    assert sum(rests) == pytest.approx(RECENT_SECONDS, rel=0.2)


def test_a_health_check_passes_the_requests_that_wait_for_a_thread():
    threads, served, release = _Threads("threads", most=0), [], threading.Event()
    threads.set_thread_count(1)

    def add(path):
        def service():
            served.append(path)
            release.wait()

        threads.add_task(SimpleNamespace(requests=[SimpleNamespace(path=path)], service=service))

    wait_for(lambda: len(threads.threads) == 1)
    add("/first")
    wait_for(lambda: served)
    for path in ("/v1/completions", "/v1/completions", HEALTH_CHECKS[0]):
        add(path)
    release.set()
    wait_for(lambda: len(served) == 4)
    threads.shutdown()
    assert served[1] == "/healthz"


def test_a_burst_gets_one_thread_for_each_request():
    threads, release, served = _Threads("threads", most=1000), threading.Event(), []
    wait_for(lambda: threads.active_count == 0)
    task = SimpleNamespace(requests=[], service=lambda: (served.append(1), release.wait()))
    for _ in range(40):
        threads.add_task(task)
    assert len(threads.threads) == 40
    threads.loop.start()
    wait_for(lambda: len(served) == 40)
    release.set()
    threads.loop.stop()
    threads.shutdown()


def gather(deltas, memory):
    reply = WholeReply(memory)
    assert reply.gather(deltas)
    return reply.choices


def test_a_whole_reply_keeps_its_order_and_stays_within_its_callers_memory():
    token, call, quota = SampledToken(7, -0.5, [(8, -1.5)] * 20), ToolCall("f", "{}"), Quota(2**18)
    written = [[Reasoning("a")], [], [Reasoning("é"), Content("b")], [call], [Content("c")]]
    (choice,) = gather((Delta(0, events, token, n, None) for n, events in enumerate(written)), Holding(quota, "a"))
    assert choice.events() == [Reasoning("aé"), Content("b"), call, Content("c")]
    assert list(choice) == [(token, offset) for offset in range(5)]

    deltas = [Delta(0, [], token, 0, None)] * 2000
    with pytest.raises(Busy, match="ask for a stream"):
        gather(deltas, Holding(quota, "a"))
    assert gather(deltas[:400], Holding(quota, "b"))


def test_forward_calls_wait_their_turn_in_bytes_but_not_for_another_callers(monkeypatch, tmp_path):
    body = safetensors.numpy.save(
        {name: np.ones((1, 8), np.int32 if "ids" in name else np.float32) for name in forward._INPUTS}
    )
    monkeypatch.setattr(forward, "COMPUTING_BYTES", 2 * len(body))
    computing, waiting, release = [], set(), threading.Event()

    def compute(name, layer, x, *_):
        computing.append(name)
        assert name == "light" or release.wait(60)
        return x

    def ask(key):
        def left():
            waiting.add(threading.get_ident())
            return False

        headers = {"Authorization": f"Bearer {key}", "Content-Type": forward.BINARY}
        options = {"data": body, "headers": headers, "environ_base": {"waitress.client_disconnected": left}}
        with route.app.test_client().post(f"/api/v1/models/{key}/layers/0/forward", **options) as reply:
            return reply.status_code

    route = _routes(Access(lambda: True, lambda _: INFER, list))
    forward.add_forward(
        route,
        SimpleNamespace(forward=compute),
        str,
        RequestLimit(5, "requests"),
        InterpreterTurns(),
        accounts_for(route, tmp_path),
    )
    with ThreadPoolExecutor(5) as pool:
        calls = pool.map(ask, ["heavy"] * 5)
        wait_for(lambda: len(waiting) == 5 and len(computing) >= 2)
        answers = ask("heavy"), ask("light")
        seen = list(computing)
        release.set()
        assert (answers, seen, list(calls)) == ((429, 200), ["heavy", "heavy", "light"], [200] * 5)
