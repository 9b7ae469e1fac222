"""OpenAI's requests, and what they ask of the engine. A parameter is honoured, harmless, or refused by name."""

import dataclasses
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from msgspec import Meta, Struct

from gpud.api.http.json_bodies import JsonAllowance
from gpud.api.http.routing import validate
from gpud.api.inference.conversation import MAX_MESSAGES, MAX_TOOLS, check_nesting
from gpud.api.inference.openai.constraints import ResponseFormat, StructuredOutputs, constraint_of
from gpud.api.inference.openai.messages import ChatMessage, NamedTool, Tool
from gpud.api.inference.openai.parameters import without_idle_fields
from gpud.api.inference.sampling import SamplingRequest, Stop, Stops
from gpud.engine.generation import GenerationRequest
from gpud.engine.sampling.sampler import Sampling
from gpud.engine.text.chat import Conversation
from gpud.errors import Invalid

MAX_CHOICES = 128
"""Over all prompts of a request."""
UNLIMITED = -1
_MOST_TOKENS = 2**31 - 1

Length = Annotated[int, Meta(ge=UNLIMITED, le=_MOST_TOKENS, description="-1 is the rest of the context")]
TopCount = Annotated[int, Meta(ge=0, le=20)]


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


class Request(SamplingRequest, kw_only=True):
    """What a completion and a chat have in common."""

    max_tokens: Length | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stop: Stop | Stops = []
    return_token_ids: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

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
        if max_tokens == 0 and not self.reply_options().echo:
            advice = f"`max_tokens` must be at least 1, or {UNLIMITED} for the rest of the context"
            raise Invalid(advice, "max_tokens")
        return dataclasses.replace(
            self.generation(prompts, defaults, [self.stop] if isinstance(self.stop, str) else self.stop, logprobs),
            choices=self.n,
            constraint=constraint_of(self.response_format, self.structured_outputs),
            max_tokens=_MOST_TOKENS if max_tokens == UNLIMITED else max_tokens,
            max_tokens_must_fit=max_tokens != UNLIMITED,
        )


class CompletionRequest(Request, kw_only=True):
    prompt: Annotated[str | list[int | str | list[int]], Meta(description="Text or token ids, or a list of either")]
    logprobs: TopCount | bool | None = None
    echo: bool = False
    suffix: Annotated[str, Meta(description="The text after the gap that is to be filled")] = ""

    def reply_options(self) -> ReplyOptions:
        return super().reply_options()._replace(echo=self.echo)

    def for_engine(self, defaults: Sampling) -> GenerationRequest:
        logprobs = None if self.logprobs is None or self.logprobs is False else int(self.logprobs)
        if self.echo and self.suffix:
            raise Invalid("`suffix` cannot be combined with `echo`", "suffix")
        scored = self.echo and (logprobs is not None or self.max_tokens == 0)
        request = self._for_engine(self._prompts(), defaults, self.max_tokens, logprobs)
        return dataclasses.replace(request, default_max_tokens=16, suffix=self.suffix, score_prompt=scored)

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
    add_generation_prompt: Annotated[bool, Meta(description="True, unless a message is continued")] | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def for_engine(self, defaults: Sampling) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise Invalid("top_logprobs needs logprobs to be true")
        if self.continue_final_message and self.add_generation_prompt:
            raise Invalid("`continue_final_message` needs `add_generation_prompt` to be false", "add_generation_prompt")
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
            {"add_generation_prompt": self.add_generation_prompt is not False} | self.chat_template_kwargs,
            strict={tool.function.name for tool in self.tools if tool.function.strict},
            continues=self.continue_final_message,
        )
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return self._for_engine(conversation, defaults, max_tokens, self.top_logprobs if self.logprobs else None)

    def _must_call(self) -> str | bool:
        choice, names = self.tool_choice, [tool.function.name for tool in self.tools]
        if choice in ("none", "auto"):
            return False
        if not names or self.add_generation_prompt is False:
            raise Invalid("this `tool_choice` needs `tools`, and `add_generation_prompt` to be true")
        if isinstance(choice, NamedTool) and choice.function.name not in names:
            raise Invalid(f"`tool_choice` names {choice.function.name}, which is not among `tools`")
        return choice.function.name if isinstance(choice, NamedTool) else True


R = TypeVar("R", bound=CompletionRequest | ChatRequest)


def parse_request(fields: dict[str, Any], kind: type[R]) -> R:
    return validate(without_idle_fields(fields, honoured=kind.__struct_fields__), kind)
