"""A job at a worker's own instance."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from gpud.api.http.turns import InterpreterTurns
from gpud.api.inference import instance_stream
from gpud.api.inference.instance_stream import InstanceStream
from gpud.engine.sampling.sampler import Sampling
from gpud.engine.token_stream import TokenBatch, TokenJob
from gpud.worker.instance import BuiltinInstance

JOB, STARTED = TokenJob(prompts=[bytes(4)], max_lengths=[2], sampling=Sampling()), TokenBatch(is_last=True)


@pytest.fixture
def instance(monkeypatch):
    """Its jobs give `STARTED`."""
    started = SimpleNamespace(receive=lambda: STARTED, close=lambda: None)
    monkeypatch.setattr(instance_stream, "TokenStream", lambda *_: started)
    made = BuiltinInstance(SimpleNamespace(retiring=False), 1, lambda: None)
    made.engine = object()
    return made


def test_a_job_is_not_silent_while_another_of_its_caller_has_the_turn(instance):
    turns = InterpreterTurns()
    with ThreadPoolExecutor(1) as thread, contextlib.closing(InstanceStream(instance, JOB, "heavy", turns)) as stream:
        with turns.take("heavy"):
            assert thread.submit(stream.receive).result(60) == TokenBatch()
        assert stream.receive() is STARTED


def test_a_job_is_not_silent_while_its_caller_rests(instance):
    def sleep(seconds):
        clocks.wall += seconds

    clocks = SimpleNamespace(wall=0.0, cpu=0.0)
    turns, heard_at = InterpreterTurns(lambda: clocks.wall, lambda: clocks.cpu, sleep), [0.0]
    with turns.open_work("light"), contextlib.closing(InstanceStream(instance, JOB, "heavy", turns)) as stream:
        with turns.take("heavy"):
            clocks.cpu += 3
        while stream.receive() is not STARTED:
            heard_at.append(clocks.wall)
    assert clocks.wall > 20 and len(heard_at) > 2 * clocks.wall
