"""Compiles a grammar with llguidance, and follows one answer through it."""

import copy
import json
import re
from types import SimpleNamespace
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from gpud.engine.constraints.grammar import AnswerGrammar, json_grammar
from gpud.engine.text.tokenizer import Tokenizer
from gpud.errors import Invalid

_LIMITS = LLParserLimits(verbose_errors=False)
_SEARCHED_CHARACTERS = 2**21
"""So much of a schema's parts is compiled again, each by itself, to find the one at fault."""


class BadGrammar(Invalid):
    """In llguidance's own words, which `refusal_of` puts into the request's."""

    code = "bad_grammar"


class Vocabulary:
    """A model's tokens as llguidance sees them. To make one holds the interpreter, so an instance does it at its start.

    Markers are text to it. Other special tokens, and the ids that only the model has, never fit a grammar.
    """

    def __init__(self, text: Tokenizer, size: int) -> None:
        self.ends = sorted(token for token in text.end_tokens if token < size)
        spellings = text.spellings(size)
        for token in self.ends:
            spellings[token] = b""
        # llguidance needs an end. For a model that has none, it is an id that is never picked.
        tokens = _Tokens(
            tokens=[*spellings, b""],
            eos_token_id=size,
            bos_token_id=None,
            special_token_ids=[],
            is_tokenizer_wrapper=True,
        )
        self.library = LLTokenizer(tokens, eos_token=self.ends or size)  # type: ignore[arg-type]


class _Tokens(SimpleNamespace):
    def __call__(self, text: str) -> list[int]:
        raise AssertionError("only forcing tokenises, and it is off")


class Guide:
    """Knows which tokens may come next in one answer. Its slow work lets go of the interpreter."""

    def __init__(self, vocabulary: Vocabulary, grammar: str, field: str) -> None:
        """Those are the `text` and the `field` of an `AnswerGrammar`."""
        self._field = field
        self._matcher = LLMatcher(vocabulary.library, grammar, log_level=0, limits=_LIMITS)
        if self._matcher.is_error():
            raise BadGrammar(self._matcher.get_error())
        self._is_shared = True
        self.mask = self._next_mask()
        """A bit for each token, the lowest first."""

    def fork(self) -> "Guide":
        """For another choice, before any token."""
        return copy.copy(self)

    def advance(self, *tokens: int) -> None:
        if self._is_shared:
            self._matcher, self._is_shared = self._matcher.deep_copy(), False
        self._matcher.consume_tokens(list(tokens))
        self.mask = self._next_mask()

    def _next_mask(self) -> np.ndarray:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        if self._matcher.is_error():
            why = _explained(self._matcher.get_error())
            raise Invalid(f"{self._field}: the answer cannot be held to this: {why}", self._field)
        return mask


def refusal_of(grammar: AnswerGrammar, error: str) -> Invalid:
    """llguidance does not say where in a schema the fault is, so the innermost part with the same fault is named."""
    suspects = [(schema, path, part) for schema in grammar.schemas for path, part in schema.parts if _may_fail(part)]
    roots = [(schema, "", schema.root) for schema in grammar.schemas]
    searched = 0
    for schema, path, part in [*suspects, *roots]:
        alone = json.dumps({"grammars": [json_grammar(schema, part)]})
        searched += len(alone)
        if searched > _SEARCHED_CHARACTERS:
            break
        own = LLMatcher.validate_grammar(alone, limits=_LIMITS)
        if own and own.partition("\n")[0] in error:
            return schema.refusal(path, _explained(own))
    return Invalid(f"{grammar.field}: {_explained(error)}", grammar.field)


def _may_fail(part: dict[str, Any]) -> bool:
    is_plain = part.keys() <= {"type", "properties", "items", "required", "additionalProperties", "anyOf", "$ref"}
    return not is_plain or part.get("type") not in (None, "object", "array", "string", "number", "integer", "boolean")


def _explained(error: str) -> str:
    if "oneOf" in error:
        return "the choices of `oneOf` must plainly exclude each other. Use `anyOf`"
    if "panic" in error:
        return "it is too large for llguidance"
    if "NoExtension" in error:
        return "no text fits it"
    lines = [line for line in error.splitlines() if not re.match(r"\s|<non-verbose|$", line)]
    return " ".join(line if len(line) <= 300 else f"{line[:100]} ... {line[-200:]}" for line in lines[:4])
