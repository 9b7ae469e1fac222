"""/v1, mostly through the real client."""

import contextlib
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import openai
import pytest
from tokenizers import Tokenizer

from gpud.api.inference.openai.messages import ChatMessage
from gpud.api.inference.openai.requests import ChatRequest
from tests.support.checkpoints import altered
from tests.support.daemons import CHECKPOINTS, LOGPROB_TOLERANCE, expected, wait_for

GREEDY = expected("mixtral")["greedy"]
TOKENIZER = Tokenizer.from_file(str(CHECKPOINTS / "mixtral" / "tokenizer.json"))
END = TOKENIZER.token_to_id("<|end|>")
HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "f"}}


def called(arguments):
    return [*HELLO, {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


def nested(depth):
    return {"a": nested(depth - 1) if depth > 1 else 0}


def ids(text):
    return TOKENIZER.encode(text).ids


def only(text, bias=100):
    return {str(token): bias for token in ids(text)}


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=served.url + "/v1", api_key="unused", max_retries=0) as made:
        yield made


@pytest.fixture
def complete(served):
    def call(**fields):
        body = {"model": "mixtral", "prompt": GREEDY["prompt"], "return_token_ids": True, "ignore_eos": True}
        return served.call("POST", "/v1/completions", body | fields)["choices"]

    return call


def test_the_client_lists_chats_and_streams(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("mixtral").id] == ["mixtral"]
    options = {"model": "mixtral", "messages": HELLO, "max_completion_tokens": 9, "temperature": 0, "user": "u"}
    reply = client.chat.completions.create(**options, extra_body={"return_token_ids": True})
    (choice,), prompt = reply.choices, ids("<|start|>user\nHello<|end|>\n<|start|>assistant\n")
    assert (choice.message.role, choice.finish_reason, choice.prompt_token_ids) == ("assistant", "length", prompt)
    assert choice.message.content == TOKENIZER.decode(choice.token_ids)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (24, 9, 33)

    *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens, last.object) == ([], 33, "chat.completion.chunk")

    client.chat.completions.create(**options | {"messages": [*HELLO, choice.message.model_dump(), *HELLO]})
    with pytest.raises(openai.NotFoundError, match="absent"):
        client.chat.completions.create(**options | {"model": "absent"})


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
def test_streamed_text_is_the_whole_text_and_splits_no_character(client):
    options = {"model": "mixtral", "prompt": "x", "max_tokens": 900, "temperature": 30, "seed": 1, "n": 2}
    options |= {"logit_bias": only("é€"), "extra_body": {"return_token_ids": True, "top_k": 5}}
    chunks = [chunk.choices[0] for chunk in client.completions.create(**options, stream=True)]
    for choice in client.completions.create(**options).choices:
        assert "é" in choice.text and "€" in choice.text
        streamed = "".join(chunk.text for chunk in chunks if chunk.index == choice.index)
        assert streamed == choice.text == TOKENIZER.decode(choice.token_ids)


def test_parts_and_nulls_mean_what_plain_messages_do(served):
    def prompt(**fields):
        body = {"max_tokens": 1, "return_token_ids": True} | fields
        return served.call("POST", "/v1/chat/completions", body)["choices"][0]["prompt_token_ids"]

    parts = [{"type": "text", "text": text, "cache_control": None} for text in "ab"]
    message = dict.fromkeys(ChatMessage.__struct_fields__) | {"role": "user", "content": parts}
    nulls = dict.fromkeys({*ChatRequest.__struct_fields__, "response_format"} - {"max_tokens", "return_token_ids"})
    plain = prompt(messages=[{"role": "user", "content": "a\nb"}])
    assert prompt(**nulls | {"messages": [message]}) == plain
    assert prompt(messages=[message], tools=[TOOL], tool_choice="none", reasoning_effort="none") == plain


def test_what_asks_for_nothing_is_accepted(served):
    def prompt(**fields):
        body = {"messages": HELLO, "max_tokens": 1, "return_token_ids": True} | fields
        return served.call("POST", "/v1/chat/completions", body)["choices"][0]["prompt_token_ids"]

    neutral = {"echo": False, "typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "bad_words": [], "top_a": 0}
    assert prompt(**neutral) == prompt()
    null, empty = ([*HELLO, {"role": "assistant", "content": content}, *HELLO] for content in (None, ""))
    assert prompt(messages=null) == prompt(messages=empty)
    half, replaced = ([{"role": "user", "content": f"well done {end}"}] for end in ("\ud83c", "\ufffd"))
    assert prompt(messages=half) == prompt(messages=replaced)


def test_max_tokens_of_minus_one_is_the_rest_of_the_context(complete):
    (choice,) = complete(prompt=[1] * 4070, max_tokens=-1)
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (26, "length")


def test_a_long_reply_comes_in_pieces_and_says_what_its_stream_says(served):
    body = {"messages": HELLO, "n": 3, "max_tokens": 40, "seed": 0, "logprobs": True, "top_logprobs": 20}
    whole = served.post("/v1/chat/completions", body | {"ignore_eos": True})
    assert "Content-Length" not in whole.headers and whole.json()["usage"]["completion_tokens"] == 120
    lines = served.post("/v1/chat/completions", body | {"ignore_eos": True, "stream": True}).iter_lines()
    streamed = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith(b"data: {")]
    for choice in whole.json()["choices"]:
        own = [chunk for chunk in streamed if chunk["index"] == choice["index"]]
        assert choice["message"]["content"] == "".join(chunk["delta"]["content"] for chunk in own)
        for entry, chunk in zip(choice["logprobs"]["content"], own, strict=True):
            (other,) = chunk["logprobs"]["content"]
            assert (entry["token"], len(entry["top_logprobs"])) == (other["token"], 20)
            assert entry["logprob"] == pytest.approx(other["logprob"], abs=LOGPROB_TOLERANCE)


def test_a_seed_fixes_each_choice(complete):
    def tokens(**fields):
        return [tuple(choice["token_ids"]) for choice in complete(temperature=2, **fields)]

    five = tokens(seed=-7, n=5)  # more than the batch holds
    assert len(set(five)) == 5 and {len(choice) for choice in five} == {16}
    assert tokens(seed=-7, n=5) == five and tokens(seed=-7) == five[:1]
    assert tokens(seed=8) != five[:1] and tokens() != tokens()


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-4}])
def test_narrow_sampling_is_greedy(complete, narrow):
    assert complete(max_tokens=8, **narrow)[0]["token_ids"] == GREEDY["token_ids"]


def test_stops(complete):
    options = {"max_tokens": 40, "seed": 0, "temperature": 10, "top_k": 8, "logit_bias": only("abcdefgh")}
    text = complete(**options)[0]["text"]
    (choice,) = complete(**options, stop=["never", stop := text[20:23]])
    assert (choice["text"], choice["finish_reason"]) == (text[: text.index(stop)], "stop")
    assert len(choice["token_ids"]) == text.index(stop) + 3
    assert complete(**options, stop=text[-2:] + "never")[0]["text"] == text

    (choice,) = complete(temperature=0, stop_token_ids=[GREEDY["token_ids"][3]])
    assert (choice["token_ids"], choice["finish_reason"]) == (GREEDY["token_ids"][:4], "stop")
    (choice,) = complete(logit_bias={END: 100}, ignore_eos=False)
    assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("", [END], "stop")
    assert complete(logit_bias={END: 100}, max_tokens=2, skip_special_tokens=False)[0]["text"] == "<|end|>" * 2


def test_penalties_and_bias(complete):
    def commonest(**fields):
        return max(Counter(complete(temperature=0, max_tokens=120, **fields)[0]["token_ids"]).values())

    assert commonest() > commonest(presence_penalty=2) >= commonest(frequency_penalty=2)
    assert commonest(repetition_penalty=100) == 1
    assert commonest(frequency_penalty=-2) > 60
    first = GREEDY["token_ids"][0]
    assert first not in complete(temperature=0, logit_bias={first: -100})[0]["token_ids"]


def test_logprobs(client, complete):
    logprobs = complete(temperature=0, max_tokens=8, logprobs=3)[0]["logprobs"]
    assert logprobs["token_logprobs"] == pytest.approx(GREEDY["logprobs"], abs=LOGPROB_TOLERANCE)
    assert logprobs["tokens"][:2] == ["bytes:\\xd5", ","]
    for token, logprob, top in zip(*map(logprobs.get, ("tokens", "token_logprobs", "top_logprobs")), strict=True):
        assert len(top) == 3 and top[token] == logprob == max(top.values())

    options = {"model": "mixtral", "messages": HELLO, "max_tokens": 30, "seed": 0, "logprobs": True, "top_logprobs": 2}
    (choice,) = client.chat.completions.create(**options, logit_bias=dict.fromkeys((256, 257, END), -100)).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == choice.message.content
    assert all(len(entry.top_logprobs) == 2 and entry.logprob <= entry.top_logprobs[0].logprob for entry in entries)


def test_several_prompts_echo_and_a_cached_start(served, complete):
    choices = complete(prompt=["ab", ids("cd")], n=2, echo=True, max_tokens=1, logit_bias=only("!"))
    assert [(choice["index"], choice["text"]) for choice in choices] == list(enumerate(["ab!", "ab!", "cd!", "cd!"]))
    body = {"prompt": "a start of its own " * 4, "temperature": 0}  # 76 tokens; and the model may go unnamed
    first, again = (served.call("POST", "/v1/completions", body) for _ in range(2))
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (first, again)] == [0, 64]
    assert first["choices"] == again["choices"]
    salted = [served.call("POST", "/v1/completions", body | {"cache_salt": salt}) for salt in "aba"]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in salted] == [0, 0, 64]


def test_the_checkpoint_sets_the_defaults(served, complete, tmp_path):
    defaults = {"top_k": 1, "max_new_tokens": 5, "eos_token_id": [END, GREEDY["token_ids"][6]]}
    served.deploy(altered(tmp_path / "tuned", files={"generation_config.json": defaults}), max_context=40)
    assert complete(model="tuned")[0]["token_ids"] == GREEDY["token_ids"][:5]
    assert complete(model="tuned", max_tokens=20, ignore_eos=False)[0]["token_ids"] == GREEDY["token_ids"][:7]
    assert complete(model="tuned", top_k=-1, temperature=5, seed=0)[0]["token_ids"] != GREEDY["token_ids"][:5]
    assert len(complete(model="tuned", prompt=[1] * 38)[0]["token_ids"]) == 2
    assert "mixtral, tuned" in served.post("/v1/completions", {"prompt": "x"}).text
    served.call("DELETE", "/api/v1/models/tuned")


def test_the_checkpoint_sets_the_penalties_and_the_total_length(served, complete, tmp_path):
    defaults = {"top_k": 1, "frequency_penalty": -2, "max_length": 30, "skip_special_tokens": False}
    defaults["suppress_tokens"] = [65, 10**6]
    served.deploy(altered(tmp_path / "own", files={"generation_config.json": defaults}), max_context=40)
    own = complete(model="own", prompt=[1] * 5)[0]["token_ids"]
    assert own == complete(model="own", prompt=[1] * 5, frequency_penalty=-2, max_tokens=25)[0]["token_ids"]
    assert own != complete(model="own", prompt=[1] * 5, frequency_penalty=0)[0]["token_ids"]
    assert complete(model="own", logit_bias={END: 100}, max_tokens=1)[0]["text"] == "<|end|>"
    for sampling in ({}, {"top_k": -1, "top_p": 0.9}):
        assert complete(model="own", logit_bias={65: 100, 66: 50}, max_tokens=1, **sampling)[0]["token_ids"] == [66]
    served.call("DELETE", "/api/v1/models/own")


def test_a_full_queue_answers_429_and_clients_that_leave_free_their_places(served):
    # Minutes of work, were nobody to leave. Each choice fills the KV cache, so they take turns.
    endless = {"model": "mixtral", "prompt": "x", "n": 128, "max_tokens": 4000, "ignore_eos": True}

    def crowd():
        connection = stack.enter_context(contextlib.closing(HTTPConnection(served.url.removeprefix("http://"))))
        connection.request("POST", "/v1/completions", json.dumps(endless))
        reply = served.post("/v1/completions", {"prompt": ""})  # which is answered at once either way
        return [reply] if reply.status_code == 429 else []

    with contextlib.ExitStack() as stack:
        assert stack.enter_context(served.post("/v1/completions", endless | {"stream": True}, stream=True)).ok
        (refusal,) = wait_for(crowd)
        assert refusal.json()["error"]["type"] == "rate_limit_error" and refusal.headers["Retry-After"]
        assert served.get("/healthz").ok

    def all_four_fit():
        return all(
            pool.map(lambda _: served.post("/v1/completions", endless | {"n": 1, "max_tokens": 300}).ok, range(4))
        )

    with ThreadPoolExecutor(4) as pool:
        wait_for(all_four_fit)
    served.check_greedy("mixtral", GREEDY)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": [1] * 4096}, "4096 tokens, but this model's context is 4096"),
        ({"prompt": "word " * 2_000_000}, "more than 8192 tokens"),
        ({"prompt": "x", "max_tokens": 4096}, "max_tokens is 4096"),
        ({"prompt": [1, 259]}, "prompt: token id 259 is out of range"),
        ({"prompt": [-1]}, "token id -1"),
        ({"prompt": [10**30]}, "out of range"),
        ({"prompt": []}, "prompt is empty"),
        ({"prompt": ["x", ""]}, "prompt is empty"),
        ({"prompt": ["x", 1]}, "prompt mixes"),
        ({"prompt": [[1]] * 2_000_000}, "at most 262144 lists and objects"),
        ({"prompt": "x"} | dict.fromkeys(map(str, range(1024))), "at most 1024 fields"),
        ({"messages": called(json.dumps({"a": [[]] * 2**17})) * 2}, "`arguments` of all calls in `messages` may"),
        ({"messages": HELLO, "echo": True}, "`echo` is not supported, except as false"),
        ({"messages": [{"role": "user", "content": None}]}, "needs `content`"),
        ({}, "`prompt`"),
        ({"prompt": "x", "temprature": 1}, "did you mean `temperature`"),
        ({"prompt": "x", "temperature": -1}, "`temperature`"),
        ({"prompt": "x", "max_tokens": 0}, "`max_tokens`"),
        ({"prompt": ["x"] * 65, "n": 2}, "at most 128"),
        ({"prompt": "x", "logit_bias": {"259": 1}}, "logit_bias: token id 259"),
        ({"prompt": "x", "stop_token_ids": [300]}, "stop_token_ids: token id 300"),
        ({"prompt": "x", "best_of": 3}, "`best_of` is not supported"),
        ({"prompt": "x", "suffix": "y"}, "`suffix` is not supported"),
        ({"prompt": "x", "echo": True, "suffix": "y"}, "cannot be combined with `echo`"),
        ({"messages": []}, "`messages`"),
        ({"messages": [{"role": "assistant", "contnet": "x"}]}, "needs `content`"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "assistant", "content": "", "function_call": {"name": "f"}}]}, "function_call"),
        ({"messages": HELLO, "tools": [TOOL]}, "`tools` is not supported: this model's chat template"),
        ({"prompt": "x", "tools": [TOOL]}, "`tools` is not supported"),
        ({"messages": HELLO, "tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"messages": HELLO, "tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name"),
        ({"messages": HELLO, "tool_choice": "required"}, "needs `tools`"),
        ({"messages": HELLO, "tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "g, which is not among"),
        ({"messages": HELLO, "reasoning_effort": "high"}, "`reasoning_effort` is not supported"),
        ({"messages": called("{}")}, "`tool_calls` is not supported"),
        ({"messages": called(json.dumps(nested(65)))}, "nested at most 64 deep"),
        ({"messages": HELLO, "tools": [{"function": {"name": "f", "parameters": nested(65)}}]}, "at most 64 deep"),
        ({"messages": HELLO, "chat_template_kwargs": {"a": [0] * 2**18}}, "at most 262144 values"),
        ({"messages": HELLO * 16385}, "length <= 16384 - at `messages`"),
        ({"messages": HELLO, "tools": [TOOL] * 1025}, "length <= 1024 - at `tools`"),
        ({"messages": [{"role": "user", "content": "x" * 2**24}]}, "in all"),
        ({"prompt": "x", "stop_token_ids": [1] * 16385}, "length <= 16384 - at `stop_token_ids`"),
        ({"messages": HELLO, "response_format": {"type": "xml"}}, "response_format"),
        ({"messages": HELLO, "top_logprobs": 2}, "needs logprobs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_refused_with_its_cause(served, fields, cause, stream):
    reply = served.post(
        "/v1/chat/completions" if "messages" in fields else "/v1/completions", fields | {"stream": stream}
    )
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert cause in reply.json()["error"]["message"]
    served.check_greedy("mixtral", GREEDY)
