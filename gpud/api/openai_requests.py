"""OpenAI's requests, and the orders that they stand for. A parameter is honoured, harmless, or refused by name."""

import dataclasses
import json
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from gpud.api.routing import validate
from gpud.engine.generation import Order
from gpud.engine.sampling import Sampling
from gpud.engine.text import Text
from gpud.errors import Invalid
from gpud.records import Body

MAX_CHOICES = 128
"""Over all prompts of a request."""

# Accepted only with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "best_of": (1,),
    "function_call": ("none",),
    "functions": ([],),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "prediction": (),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
    "verbosity": (),
    "web_search_options": (),
}
_HARMLESS = {"user", "metadata", "store", "service_tier", "parallel_tool_calls", "safety_identifier"}
_HARMLESS |= {"prompt_cache_key", "prompt_cache_retention"}

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Length = Annotated[int, Meta(ge=1, lt=2**31)]
TopCount = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=1024)]


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class Request(Body, kw_only=True):
    model: Annotated[str, Meta(description="May be left out while only one model is served")] | None = None
    max_tokens: Length | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: dict[Annotated[str, Meta(pattern=r"^[0-9]{1,10}$")], Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: int | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stop: Stop | Annotated[list[Stop], Meta(max_length=64)] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None

    def _order(self, text: Text, prompts: list[str | list[int]], max_tokens: int | None, logprobs: int | None) -> Order:
        defaults = text.defaults
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if len(prompts) * self.n > MAX_CHOICES:
            raise Invalid(f"n times the number of prompts must be at most {MAX_CHOICES}")
        sampling = Sampling(
            temperature=_first(
                self.temperature, 0.0 if defaults.do_sample is False else None, defaults.temperature, 1.0
            ),
            top_p=_first(self.top_p, defaults.top_p, 1.0),
            top_k=_first(self.top_k, defaults.top_k, 0),
            min_p=_first(self.min_p, defaults.min_p, 0.0),
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=_first(self.repetition_penalty, defaults.repetition_penalty, 1.0),
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            logprobs=logprobs,
        )
        return Order(
            prompts,
            sampling,
            choices=self.n,
            max_tokens=max_tokens,
            seed=self.seed,
            stops=[stop for stop in stops if stop],
            stop_tokens=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
        )


class CompletionRequest(Request, kw_only=True):
    prompt: Annotated[str | list[int | str | list[int]], Meta(description="Text or token ids, or a list of either")]
    logprobs: TopCount | bool | None = None
    echo: bool = False

    def order(self, text: Text) -> Order:
        if self.echo and self.logprobs is not None and self.logprobs is not False:
            raise Invalid("echo is not supported together with logprobs")
        single = isinstance(self.prompt, str) or all(isinstance(item, int) for item in self.prompt)
        prompts: list[Any] = [self.prompt] if single else list(self.prompt)
        if any(isinstance(prompt, int) for prompt in prompts):
            raise Invalid("prompt mixes token ids with whole prompts")
        logprobs = None if self.logprobs is None or self.logprobs is False else int(self.logprobs)
        order = self._order(text, prompts, self.max_tokens, logprobs)
        return dataclasses.replace(order, default_max_tokens=16)


class Part(Struct):
    type: str
    text: str | None = None


class Message(Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[Any] | None = None
    function_call: Any = None
    audio: Any = None

    def for_template(self) -> dict[str, Any]:
        content = self.content
        for field in ("tool_calls", "function_call", "audio"):
            if getattr(self, field):
                raise Invalid(f"messages: {field} is not supported")
        if isinstance(content, list):
            if other := next((part for part in content if part.type != "text" or part.text is None), None):
                raise Invalid(f"messages: a content part of type {other.type!r} is not supported, only one with text")
            content = "\n".join(part.text or "" for part in content)
        if content is None:
            raise Invalid(f"messages: a message with the role {self.role} needs `content`")
        extras = {key: value for key in ("name", "tool_call_id") if (value := getattr(self, key))}
        return {"role": "system" if self.role == "developer" else self.role, "content": content, **extras}


class ChatRequest(Request, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    def order(self, text: Text) -> Order:
        if self.top_logprobs and not self.logprobs:
            raise Invalid("top_logprobs needs logprobs to be true")
        variables = {"tools": None, "documents": None, "add_generation_prompt": self.add_generation_prompt}
        prompt = text.render_chat(
            [message.for_template() for message in self.messages], variables | self.chat_template_kwargs
        )
        logprobs = self.top_logprobs if self.logprobs else None
        order = self._order(text, [prompt], self.max_completion_tokens or self.max_tokens, logprobs)
        return dataclasses.replace(order, add_special_tokens=False)


R = TypeVar("R", CompletionRequest, ChatRequest)
T = TypeVar("T")


def parse_request(fields: dict[str, Any], kind: type[R]) -> R:
    for name, neutral in _NEUTRAL.items():
        value = fields.get(name)
        if value is not None and value not in neutral and (name, value) != ("best_of", fields.get("n")):
            but = f", except as {json.dumps(neutral[0])}" if neutral else ""
            raise Invalid(f"`{name}` is not supported{but}")
    return validate(
        {name: value for name, value in fields.items() if name not in _NEUTRAL and name not in _HARMLESS}, kind
    )


def _first(*values: T | None) -> T:
    return next(value for value in values if value is not None)
