"""OpenAI's requests, and what they ask of the engine. A parameter is honoured, harmless, or refused by name."""

import dataclasses
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from msgspec import Meta, Struct

from gpud.api.http.json_bodies import JsonAllowance
from gpud.api.http.routing import validate
from gpud.api.inference.openai.messages import MAX_MESSAGES, MAX_TOOLS, ChatMessage, NamedTool, Tool, check_nesting
from gpud.api.inference.openai.parameters import without_idle_fields
from gpud.engine.generation import SAMPLING_NUMBERS, GenerationRequest
from gpud.engine.sampling.sampler import Sampling
from gpud.engine.text.chat import Conversation
from gpud.errors import Invalid
from gpud.protocol.records import Body

MAX_CHOICES = 128
"""Over all prompts of a request."""
MAX_LISTED_TOKENS = 2**14
"""In `logit_bias` and in `stop_token_ids`."""
UNLIMITED = -1
_MOST_TOKENS = 2**31 - 1

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Length = Annotated[int, Meta(ge=UNLIMITED, le=_MOST_TOKENS, description="-1 is the rest of the context")]
TopCount = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=1024)]
TokenKey = Annotated[str, Meta(pattern=r"^[0-9]{1,10}$", description="a token id")]
Bias = Annotated[float, Meta(ge=-100, le=100)]


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class ReplyOptions(NamedTuple):
    """What a request says about the form of its reply."""

    model: str
    stream: bool
    streaming: StreamOptions
    token_ids: bool
    echo: bool


class Request(Body, kw_only=True):
    """What a completion and a chat have in common."""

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

    def reply_options(self) -> ReplyOptions:
        streaming = self.stream_options or StreamOptions()
        return ReplyOptions(self.model or "", self.stream, streaming, self.return_token_ids, echo=False)

    def _for_engine(
        self,
        prompts: Conversation | list[str | list[int]],
        defaults: Sampling,
        max_tokens: int | None,
        logprobs: int | None,
    ) -> GenerationRequest:
        if max_tokens == 0:
            raise Invalid(f"`max_tokens` must be at least 1, or {UNLIMITED} for the rest of the context")
        given = {name: value for name in SAMPLING_NUMBERS if (value := getattr(self, name)) is not None}
        biases = {int(token): bias for token, bias in self.logit_bias.items()}
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return GenerationRequest(
            prompts,
            dataclasses.replace(defaults, **given, logit_bias=biases, logprobs=logprobs),
            choices=self.n,
            max_tokens=_MOST_TOKENS if max_tokens == UNLIMITED else max_tokens,
            max_tokens_must_fit=max_tokens != UNLIMITED,
            seed=self.seed,
            stops=[stop for stop in stops if stop],
            stop_tokens=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            cache_salt=self.cache_salt,
        )


class CompletionRequest(Request, kw_only=True):
    prompt: Annotated[str | list[int | str | list[int]], Meta(description="Text or token ids, or a list of either")]
    logprobs: TopCount | bool | None = None
    echo: bool = False

    def reply_options(self) -> ReplyOptions:
        return super().reply_options()._replace(echo=self.echo)

    def for_engine(self, defaults: Sampling) -> GenerationRequest:
        logprobs = None if self.logprobs is None or self.logprobs is False else int(self.logprobs)
        if self.echo and logprobs is not None:
            raise Invalid("echo is not supported together with logprobs")
        request = self._for_engine(self._prompts(), defaults, self.max_tokens, logprobs)
        return dataclasses.replace(request, default_max_tokens=16)

    def _prompts(self) -> list[Any]:
        kinds = set() if isinstance(self.prompt, str) else set(map(type, self.prompt))
        if int in kinds and len(kinds) > 1:
            raise Invalid("prompt mixes token ids with whole prompts")
        prompts: list[Any] = [self.prompt] if kinds <= {int} else list(self.prompt)
        if len(prompts) * self.n > MAX_CHOICES:
            raise Invalid(f"n times the number of prompts must be at most {MAX_CHOICES}")
        return prompts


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

    def for_engine(self, defaults: Sampling) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise Invalid("top_logprobs needs logprobs to be true")
        check_nesting("chat_template_kwargs", self.chat_template_kwargs)
        functions = [] if self.tool_choice == "none" else [tool.for_template() for tool in self.tools]
        check_nesting("tools", functions)
        allowance = JsonAllowance(what="the `arguments` of all calls in `messages`")
        conversation = Conversation(
            [message.for_template(allowance) for message in self.messages],
            functions,
            self._must_call(),
            self.parallel_tool_calls,
            self.reasoning_effort,
            {"add_generation_prompt": self.add_generation_prompt} | self.chat_template_kwargs,
        )
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return self._for_engine(conversation, defaults, max_tokens, self.top_logprobs if self.logprobs else None)

    def _must_call(self) -> str | bool:
        choice, names = self.tool_choice, [tool.function.name for tool in self.tools]
        if choice in ("none", "auto"):
            return False
        if not names or not self.add_generation_prompt:
            raise Invalid("this `tool_choice` needs `tools`, and `add_generation_prompt` to be true")
        if isinstance(choice, NamedTool) and choice.function.name not in names:
            raise Invalid(f"`tool_choice` names {choice.function.name}, which is not among `tools`")
        return choice.function.name if isinstance(choice, NamedTool) else True


R = TypeVar("R", bound=CompletionRequest | ChatRequest)


def parse_request(fields: dict[str, Any], kind: type[R]) -> R:
    return validate(without_idle_fields(fields, honoured=kind.__struct_fields__), kind)
