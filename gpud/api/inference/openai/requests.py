"""OpenAI's requests, and the orders that they stand for. A parameter is honoured, harmless, or refused by name."""

import dataclasses
import json
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from gpud.api.http.routing import validate
from gpud.api.inference.openai.messages import MAX_MESSAGES, MAX_TOOLS, ChatMessage, NamedTool, Tool, check_nesting
from gpud.engine.generation import GenerationRequest
from gpud.engine.sampling.sampler import Sampling
from gpud.engine.text.chat import Conversation
from gpud.engine.text.tokenizer import Tokenizer
from gpud.errors import Invalid
from gpud.protocol.records import Body

MAX_CHOICES = 128
"""Over all prompts of a request."""
MAX_PROMPT_TOKENS = 2**21
MAX_LISTED_TOKENS = 2**14
"""In `logit_bias` and in `stop_token_ids`."""

# Accepted only with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "best_of": (1,),
    "function_call": ("none",),
    "functions": ([],),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "moderation": (),
    "prediction": (),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "use_beam_search": (False,),
    "verbosity": (),
    "web_search_options": (),
}
_CHAT_ONLY: dict[str, tuple[Any, ...]] = {
    "parallel_tool_calls": (True, False),
    "reasoning_effort": (),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}
_HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier"}
_HARMLESS |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Length = Annotated[int, Meta(ge=1, lt=2**31)]
TopCount = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=1024)]
TokenKey = Annotated[str, Meta(pattern=r"^[0-9]{1,10}$")]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Prompts = Annotated[list[int | str | list[int]], Meta(max_length=MAX_PROMPT_TOKENS)]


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
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[TokenKey, Bias], Meta(max_length=MAX_LISTED_TOKENS)] = {}
    seed: int | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stop: Stop | Annotated[list[Stop], Meta(max_length=64)] = []
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_LISTED_TOKENS)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool | None = None
    return_token_ids: bool = False
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    stream: bool = False
    stream_options: StreamOptions | None = None

    def _order(
        self, text: Tokenizer, prompts: list[str | list[int]], max_tokens: int | None, logprobs: int | None
    ) -> GenerationRequest:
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
            presence_penalty=_first(self.presence_penalty, defaults.presence_penalty, 0.0),
            frequency_penalty=_first(self.frequency_penalty, defaults.frequency_penalty, 0.0),
            repetition_penalty=_first(self.repetition_penalty, defaults.repetition_penalty, 1.0),
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            logprobs=logprobs,
        )
        return GenerationRequest(
            prompts,
            sampling,
            choices=self.n,
            max_tokens=max_tokens,
            seed=self.seed,
            stops=[stop for stop in stops if stop],
            stop_tokens=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=_first(self.skip_special_tokens, defaults.skip_special_tokens, True),
            cache_salt=self.cache_salt,
        )


class CompletionRequest(Request, kw_only=True):
    prompt: Annotated[str | Prompts, Meta(description="Text or token ids, or a list of either")]
    logprobs: TopCount | bool | None = None
    echo: bool = False

    def order(self, text: Tokenizer) -> GenerationRequest:
        if self.echo and self.logprobs is not None and self.logprobs is not False:
            raise Invalid("echo is not supported together with logprobs")
        single = isinstance(self.prompt, str) or all(isinstance(item, int) for item in self.prompt)
        prompts: list[Any] = [self.prompt] if single else list(self.prompt)
        if any(isinstance(prompt, int) for prompt in prompts):
            raise Invalid("prompt mixes token ids with whole prompts")
        logprobs = None if self.logprobs is None or self.logprobs is False else int(self.logprobs)
        order = self._order(text, prompts, self.max_tokens, logprobs)
        return dataclasses.replace(order, default_max_tokens=16)


class ChatRequest(Request, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    def order(self, text: Tokenizer) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise Invalid("top_logprobs needs logprobs to be true")
        check_nesting("chat_template_kwargs", self.chat_template_kwargs)
        functions = [] if self.tool_choice == "none" else [tool.for_template() for tool in self.tools]
        check_nesting("tools", functions)
        conversation = Conversation(
            [message.for_template() for message in self.messages],
            functions,
            self._must_call(),
            self.parallel_tool_calls,
            self.reasoning_effort,
            {"add_generation_prompt": self.add_generation_prompt} | self.chat_template_kwargs,
        )
        prompt, expectation = text.chat(bool(functions)).prompt(conversation)
        logprobs = self.top_logprobs if self.logprobs else None
        order = self._order(text, [prompt], self.max_completion_tokens or self.max_tokens, logprobs)
        return dataclasses.replace(order, add_special_tokens=False, expectation=expectation)

    def _must_call(self) -> str | bool:
        choice, names = self.tool_choice, [tool.function.name for tool in self.tools]
        if choice in ("none", "auto"):
            return False
        if not names or not self.add_generation_prompt:
            raise Invalid("this `tool_choice` needs `tools`, and `add_generation_prompt` to be true")
        if isinstance(choice, NamedTool) and choice.function.name not in names:
            raise Invalid(f"`tool_choice` names {choice.function.name}, which is not among `tools`")
        return choice.function.name if isinstance(choice, NamedTool) else True


R = TypeVar("R", CompletionRequest, ChatRequest)
T = TypeVar("T")


def parse_request(fields: dict[str, Any], kind: type[R]) -> R:
    unsupported = _NEUTRAL if kind is ChatRequest else _NEUTRAL | _CHAT_ONLY
    for name, neutral in unsupported.items():
        value = fields.get(name)
        if value is not None and value not in neutral and (name, value) != ("best_of", fields.get("n")):
            but = f", except as {json.dumps(neutral[0])}" if neutral else ""
            raise Invalid(f"`{name}` is not supported{but}")
    # A client sends null for parameters that are newer than gpud.
    ignored = _HARMLESS.union(unsupported, (name for name, value in fields.items() if value is None))
    return validate({name: value for name, value in fields.items() if name not in ignored}, kind)


def _first(*values: T | None) -> T:
    return next(value for value in values if value is not None)
