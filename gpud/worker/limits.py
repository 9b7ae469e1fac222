"""What an instance's steps may take, so that they stay within the memory that was claimed for it."""

import math

from gpud.checkpoint.manifest import Manifest
from gpud.device.interface import LOGIT_ROWS, PAGE_TOKENS
from gpud.engine.model.limits import Limits
from gpud.layers.layer import FEWEST_SLOTS, window_reach
from gpud.protocol.wire import InstanceTarget

_IDLE_WINDOWS = 4
_SHARED_CPU_TOKENS = 64
"""A whole step of prompts takes a CPU seconds, which is too long for another caller to wait."""


def instance_limits(target: InstanceTarget, manifest: Manifest, max_batch: int) -> Limits:
    spec = manifest.spec
    model = manifest.check_decoder()
    state, sliding = model.state(spec.activation_dtype), model.sliding(spec.activation_dtype)
    slots = state.slots(target.kv_pages)
    cache_bytes = sliding.cache_bytes(target.kv_pages, state.token_bytes) + slots * state.sequence_bytes
    padding_pages = 0 if target.device == "cpu" else 1
    cache_bytes += padding_pages * PAGE_TOKENS * state.token_bytes
    step_bytes = target.claim_bytes - manifest.dense_bytes - cache_bytes
    if target.mtp and manifest.layout.mtp:
        step_bytes -= manifest.layout.mtp.memory.total(target.kv_pages + padding_pages, target.step_tokens)
    step_tokens, sequences = _fit_step(step_bytes, target.step_tokens, max_batch, row_bytes=4 * spec.vocab)
    limits = Limits(target.context, target.kv_pages, step_tokens, sequences)
    if slots:  # a quarter of them are left for saved states
        limits = limits._replace(state_slots=slots, sequences=min(sequences, slots - slots // 4))
    if sliding.pages(target.kv_pages) < target.kv_pages:
        limits = limits._replace(window=sliding.window, window_pages=sliding.pages(target.kv_pages))
    if target.device != "cpu":
        return limits._replace(state_slots=max(slots - 1, 0))  # the decoder keeps one more, for padding
    # Host memory is taken page by page, so prompts that are over may keep only a small share of it.
    idle_bytes = max((manifest.dense_bytes + manifest.expert_bytes) / 25, 64e6)
    if slots:
        limits = limits._replace(idle_states=max(idle_bytes / state.sequence_bytes, FEWEST_SLOTS))
    page_bytes = PAGE_TOKENS * state.token_bytes
    if limits.window_pages:
        window_page_bytes = PAGE_TOKENS * sliding.token_bytes
        fewest = _IDLE_WINDOWS * window_reach(sliding.window)
        limits = limits._replace(idle_window_pages=max(idle_bytes / window_page_bytes, fewest))
        page_bytes = max(page_bytes - window_page_bytes, 1)
    return limits._replace(idle_pages=idle_bytes / page_bytes, shared_prompt_tokens=_SHARED_CPU_TOKENS)


def _fit_step(step_bytes: int, tokens: int, sequences: int, row_bytes: int) -> tuple[int, int]:
    """A step's tokens and sequences.

    `step_bytes` are for `tokens` and for LOGIT_ROWS rows of logits, since the controller does not know `max_batch`.
    Further rows take the place of up to half of the tokens.
    """
    if sequences <= LOGIT_ROWS:
        return tokens, sequences
    tokens_per_row = row_bytes * tokens / (step_bytes - LOGIT_ROWS * row_bytes)
    extra_rows = min(sequences - LOGIT_ROWS, int(tokens // 2 / tokens_per_row))
    return tokens - math.ceil(extra_rows * tokens_per_row), LOGIT_ROWS + extra_rows
