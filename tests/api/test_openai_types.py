"""The openai package's own types, which its client does not enforce, against gpud's requests and replies."""

import json

import pytest
from openai import types
from openai.types import chat

from gpud.api.inference.openai.requests import ChatRequest, CompletionRequest, parse_request
from gpud.errors import Invalid

ASKED = {"model": "mixtral", "max_tokens": 3, "n": 2, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("module", "kind", "needed"),
    [(chat, ChatRequest, {"messages": HELLO}), (types, CompletionRequest, {"prompt": "Hello"})],
)
def test_every_parameter_may_be_null_and_none_is_unknown(module, kind, needed):
    names = module.completion_create_params.CompletionCreateParamsStreaming.__annotations__
    assert parse_request(dict.fromkeys(names) | needed, kind) == parse_request(needed, kind)
    for name in names:
        try:
            parse_request(needed | {name: "odd"}, kind)
        except Invalid as error:
            assert name in str(error) and "unknown field" not in str(error)


def test_replies(served):
    def streamed(path, body):
        reply = served.post(path, body | {"stream": True, "stream_options": {"include_usage": True}})
        *events, last = (line.removeprefix(b"data: ") for line in reply.iter_lines() if line)
        assert last == b"[DONE]" and len(events) > 6
        return events

    for model in served.call("GET", "/v1/models")["data"]:
        types.Model.model_validate(model, strict=True)
    body = ASKED | {"messages": HELLO, "logprobs": True, "top_logprobs": 2}
    chat.ChatCompletion.model_validate(served.call("POST", "/v1/chat/completions", body), strict=True)
    chunks = [
        chat.ChatCompletionChunk.model_validate_json(e, strict=True) for e in streamed("/v1/chat/completions", body)
    ]
    assert len({chunk.id for chunk in chunks}) == 1
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], 6)

    body = ASKED | {"prompt": "Hello", "logprobs": 2}
    types.Completion.model_validate(served.call("POST", "/v1/completions", body), strict=True)
    for event in map(json.loads, streamed("/v1/completions", body)):
        for choice in event["choices"]:  # the type is that of a whole reply, which always has a reason
            choice["finish_reason"] = choice["finish_reason"] or "length"
        types.Completion.model_validate(event, strict=True)
