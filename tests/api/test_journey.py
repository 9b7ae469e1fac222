"""An entrance in this process, whose hop to a real daemon is disturbed at chosen tokens."""

import json

import pytest
from msgspec.structs import replace

from gpud.api.inference import journey
from gpud.api.inference.instance_stream import InstanceLost
from gpud.api.inference.token_hop import RemoteStream
from gpud.errors import Unavailable
from tests.support.reciter import steering

RANDOM = {"seed": 5, "temperature": 2, "top_p": 0.8, "frequency_penalty": 1, "repetition_penalty": 1.3, "max_tokens": 9}
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("get", "now")]


@pytest.fixture
def disturb(monkeypatch):
    """Each stay at the instance gives so many tokens, and then ends with the next error."""

    def arrange(tokens, errors):
        class Disturbed(RemoteStream):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                self.left, self.error = tokens, next(errors, None)

            def receive(self):
                if not self.left:
                    raise self.error
                batch = super().receive()
                batch.is_on_trial = False
                if self.error:
                    batch.events = batch.events[: self.left]
                    self.left -= len(batch.events)
                return batch

        monkeypatch.setattr(journey, "RemoteStream", Disturbed)
        monkeypatch.setattr(journey, "_FIRST_RETRY", 0)
        monkeypatch.setattr(journey, "_POLL_SECONDS", 0)

    return arrange


def without_ids(reply):
    assert reply.status == 200, reply.text
    kept = json.loads(reply.text, parse_float=lambda _: 0.0, object_hook=lambda o: o | {"id": 0, "created": 0})
    return kept["choices"], kept["usage"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("completions", RANDOM | {"prompt": ["a" * 40, "Köln"], "n": 2, "ignore_eos": True, "return_token_ids": True}),
        ("completions", RANDOM | {"prompt": "An echo", "echo": True, "logprobs": 0, "n": 2}),
        ("completions", RANDOM | {"prompt": "Q", "structured_outputs": {"regex": "(ab|ö){3}c"}, "max_tokens": 20}),
        ("chat/completions", steering() | {"messages": [{"role": "user", "content": "Q"}], "tools": TOOLS}),
    ],
)
def test_an_answer_that_moves_after_every_token_is_the_undisturbed_one(relayed, disturb, path, body):
    undisturbed = without_ids(relayed(f"/v1/{path}", body | {"cache_salt": "first"}))
    disturb(1, iter(lambda: Unavailable("it is stopping"), None))
    assert without_ids(relayed(f"/v1/{path}", body | {"cache_salt": "second"})) == undisturbed


@pytest.mark.parametrize(("losses", "status"), [(2, 200), (3, 503)])
def test_a_request_that_was_never_on_trial_is_ended_by_its_third_loss(relayed, disturb, losses, status):
    disturb(1, iter([InstanceLost("gone")] * losses))
    reply = relayed("/v1/completions", RANDOM | {"prompt": "Q", "ignore_eos": True})
    assert reply.status == status and ("the third instance lost" in reply.text) == (status == 503)


@pytest.mark.parametrize(("beyond", "stays"), [(0, 2), (1, 1)])
def test_an_old_directory_lures_no_request_to_a_shorter_context(relayed, directory, monkeypatch, beyond, stays):
    taken = []

    class FirstLeaves(RemoteStream):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            taken.append(self)

        def receive(self):
            return replace(super().receive(), is_leaving=self is taken[0])

    monkeypatch.setattr(journey, "RemoteStream", FirstLeaves)
    entry = directory.models["reciter"]
    replaced = replace(entry.running[0], instance="replaced", context=2 * entry.context)
    directory.models["reciter"] = replace(entry, context=replaced.context, running=(replaced,))
    reply = relayed("/v1/completions", steering() | {"prompt": [1], "max_tokens": entry.context - 1 + beyond})
    assert (reply.json["choices"][0]["finish_reason"], len(taken)) == ("stop", stays)
