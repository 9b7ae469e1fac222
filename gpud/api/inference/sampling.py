"""The fields that every API's request may have. Most are vLLM's additions to OpenAI's."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from gpud.engine.generation import SAMPLING_NUMBERS, GenerationRequest
from gpud.engine.sampling.sampler import Sampling
from gpud.engine.text.chat import Conversation
from gpud.protocol.records import Body

MAX_LISTED_TOKENS = 2**14
"""In `logit_bias` and in `stop_token_ids`."""

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stop = Annotated[str, Meta(max_length=1024)]
Stops = Annotated[list[Stop], Meta(max_length=64)]
TokenKey = Annotated[str, Meta(pattern=r"^[0-9]{1,10}$", description="a token id")]
Bias = Annotated[float, Meta(ge=-100, le=100)]


class SamplingRequest(Body, kw_only=True):
    """Which model is asked, and how its tokens are chosen."""

    model: Annotated[str, Meta(description="May be left out while only one model is served")] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[TokenKey, Bias], Meta(max_length=MAX_LISTED_TOKENS)] = {}
    seed: int | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_LISTED_TOKENS)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    stream: bool = False

    def generation(
        self,
        prompts: Conversation | Sequence[str | list[int]],
        defaults: Sampling,
        stops: Sequence[str] = (),
        logprobs: int | None = None,
    ) -> GenerationRequest:
        given = {name: value for name in SAMPLING_NUMBERS if (value := getattr(self, name)) is not None}
        biases = {int(token): bias for token, bias in self.logit_bias.items()} | dict(defaults.logit_bias)
        return GenerationRequest(
            prompts,
            dataclasses.replace(defaults, **given, logit_bias=biases, logprobs=logprobs),
            seed=self.seed,
            stops=[stop for stop in stops if stop],
            stop_tokens=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            cache_salt=self.cache_salt,
        )
