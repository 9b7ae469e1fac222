"""What a retiring instance waits for, and what becomes of a coordinator's requests meanwhile."""

from types import SimpleNamespace

import flask
import pytest

from gpud.api.inference.coordinator import answer_coordinator
from gpud.errors import Unavailable
from gpud.worker.open_requests import LINGER_SECONDS, OpenRequests


@pytest.fixture
def instance():
    made = SimpleNamespace(name="m-0", retiring=False, now=0.0)
    made.requests = OpenRequests(lambda: made, lambda: None, lambda: made.now)
    return made


def stream(instance, events=(b"a", b"b"), abandoned=bool):
    late = instance.retiring

    def answer():
        admitted = instance.requests.admit(late)
        admitted.__enter__()
        response = flask.Response(iter(events), mimetype="text/event-stream")
        response.call_on_close(lambda: admitted.__exit__(None, None, None))
        return response

    return answer_coordinator(instance.requests, late, answer, abandoned)


def test_it_waits_for_a_coordinators_stream_and_a_little_longer(instance):
    response = stream(instance)
    instance.retiring = True
    instance.now += 100
    assert instance.requests.streaming and not instance.requests.idle
    response.close()
    assert not instance.requests.idle
    instance.now += LINGER_SECONDS
    assert instance.requests.idle


def test_other_requests_are_refused_once_it_retires_and_leave_nothing_to_wait_for(instance):
    with instance.requests.admit():
        instance.retiring = True
        assert not instance.requests.idle
        with pytest.raises(Unavailable, match="m-0 is stopping"), instance.requests.admit():
            pass
    assert instance.requests.idle


def test_a_late_stream_is_sent_in_one_piece_while_older_ones_are_open(instance):
    older = stream(instance)
    instance.retiring = True
    late = stream(instance)
    assert (list(late.iter_encoded()), late.mimetype) == ([b"ab"], "text/event-stream")
    late.close(), older.close()
    instance.now += LINGER_SECONDS
    assert instance.requests.idle


def test_a_late_stream_that_outlasts_them_holds_nothing_up_and_never_begins(instance):
    older = stream(instance)
    instance.retiring, seen_idle = True, []

    def events():
        yield b"a"
        older.close()
        instance.now += LINGER_SECONDS
        seen_idle.append(instance.requests.idle)
        yield b"b"

    def abandoned():
        seen_idle.append(instance.requests.idle)
        instance.requests.stopped.set()
        return False

    with pytest.raises(Unavailable):
        stream(instance, events(), abandoned)
    assert seen_idle == [True, True]
