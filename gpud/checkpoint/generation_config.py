"""generation_config.json: how a checkpoint's makers want tokens chosen, where a request does not say."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct

from gpud.checkpoint.text_files import parse_object
from gpud.checkpoint.unhonoured import Unhonoured, first_unhonoured
from gpud.errors import BadCheckpoint

FILE = "generation_config.json"


class GenerationDefaults(Struct):
    """The keys that gpud honours. A request's own fields win over them."""

    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: int | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    suppress_tokens: list[int] | None = None
    """These are never picked, whatever a request says."""
    skip_special_tokens: bool | None = None
    max_new_tokens: Annotated[int, Meta(gt=0)] | None = None
    max_length: Annotated[int, Meta(gt=0)] | None = None
    """Of the prompt and the reply together."""

    def max_tokens(self, prompt_tokens: int) -> int | None:
        """The longest reply. A prompt that is already past `max_length` is answered as if that were not set."""
        if self.max_new_tokens is None and self.max_length is not None and prompt_tokens < self.max_length:
            return self.max_length - prompt_tokens
        return self.max_new_tokens


# Not listed, because they act only together with a key that is: early_stopping, length_penalty, diversity_penalty
# and num_beam_groups. Nor are those that only change the speed, or the shape of what `generate` returns.
_UNHONOURED: Unhonoured = {
    "bad_words_ids": ([],),
    "begin_suppress_tokens": ([],),
    "constraints": ([],),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": ([],),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "guidance_scale": (1,),
    "max_time": (),
    "min_length": (0, 1),
    "min_new_tokens": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "sequence_bias": ([], {}),
    "stop_strings": ([],),
    "token_healing": (False,),
    "top_h": (),
    "typical_p": (1,),
    "watermarking_config": (),
}

# Older versions of transformers wrote their own defaults into config.json. Those say nothing of the model.
_MISPLACED: Unhonoured = {
    **_UNHONOURED,
    "frequency_penalty": (0,),
    "max_length": (20,),
    "max_new_tokens": (),
    "min_p": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "suppress_tokens": ([],),
    "temperature": (1,),
    "top_k": (0, 50),
    "top_p": (1,),
}


def parse_defaults(text: str | None) -> GenerationDefaults:
    defaults: GenerationDefaults = parse_object(FILE, "{}" if text is None else text, GenerationDefaults)
    return defaults


def check_generation(text: str | None, config: Mapping[str, Any]) -> None:
    """Without the file, transformers looks for its keys in config.json."""
    if text is None:
        if problem := first_unhonoured("config.json", config, _MISPLACED):
            raise BadCheckpoint(f"{problem} there, only in {FILE}")
        return
    parse_defaults(text)
    if problem := first_unhonoured(FILE, parse_object(FILE, text), _UNHONOURED):
        raise BadCheckpoint(problem)
