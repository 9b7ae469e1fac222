"""A sequence's part of a step: how one caller's tokens are cut into those, and what the decoder is told of each."""

from typing import NamedTuple

import numpy as np

from gpud.device.batch import TOKENS_BEFORE, Run
from gpud.engine.sequence import Sequence


class Chunk(NamedTuple):
    """A sequence's part of a step: its next `size` tokens, and then its drafts."""

    sequence: Sequence
    size: int

    def run(self) -> Run:
        sequence, start = self.sequence, self.sequence.computed
        tokens, pages = sequence.tokens(start, start + self.size), np.array(sequence.lease.pages, np.int32)
        tokens.extend(sequence.drafts)
        logit_rows = max(start + len(tokens) - sequence.logits_from, 0)
        before = sequence.tokens(max(start - TOKENS_BEFORE, 0), start)
        window_pages = sequence.window.table(len(pages))
        return Run(tokens, start, pages, sequence.phase, logit_rows, sequence.state.slots, before, window_pages)


def overtaking_length(length: int) -> int:
    """A prefill up to this long need not wait for one of `length`. Nearly equal ones finish sooner in order."""
    return length // 2


def share_prefill(sequences: list[Sequence], tokens: int) -> list[Chunk]:
    """One caller's tokens go to its prompts in order, except that half go first to much shorter ones."""
    counts = dict.fromkeys(sequences, 0)
    short = [sequence for sequence in sequences if sequence.uncomputed <= overtaking_length(sequences[0].uncomputed)]
    short.sort(key=lambda sequence: sequence.uncomputed)
    for line, kept_back in ((short, tokens - tokens // 2), (sequences, 0)):
        for sequence in line:
            count = min(sequence.uncomputed - counts[sequence], tokens - kept_back)
            counts[sequence] += count
            tokens -= count
    return [Chunk(sequence, count) for sequence, count in counts.items() if count]


def first_tokens(chunks: list[Chunk], tokens: int) -> list[Chunk]:
    kept = []
    for sequence, count in chunks:
        if tokens > 0:
            kept.append(Chunk(sequence, min(count, tokens)))
        tokens -= count
    return kept
