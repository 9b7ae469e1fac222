"""Cuts a step of prompts in two, so that one half's attention runs while other workers compute the other's experts."""

from collections.abc import Sequence

from gpud.device.batch import NO_SLOT, TOKENS_BEFORE, Run
from gpud.device.interface import Phase

FEWEST_TOKENS = 128
"""Each half reads all the weights. In a shorter step that would cost more than the wait."""


def halves(runs: Sequence[Run]) -> list[list[Run]]:
    """The same tokens in the same order, in two steps of which the first must lead in each layer. Or in one."""
    left = sum(len(run.tokens) for run in runs) // 2
    first: list[Run] = []
    second: list[Run] = []
    for run in runs:
        if left <= 0:
            second.append(run)
        elif len(run.tokens) <= left or run.phase is Phase.DECODE:
            first.append(run)
        else:
            start, end = _cut(run, left)
            first.append(start)
            second.append(end)
        left -= len(run.tokens)
    return [half for half in (first, second) if half]


def _cut(run: Run, count: int) -> tuple[Run, Run]:
    """After so many tokens. The second goes on from the state that the first leaves."""
    state, later_rows = run.state, min(run.logit_rows, len(run.tokens) - count)
    unsaved = state._replace(saved=NO_SLOT, saved_after=0)
    if state.saved_after <= count:
        first_state, second_state = state, unsaved
    else:
        first_state, second_state = unsaved, state._replace(saved_after=state.saved_after - count)
    first = run._replace(tokens=run.tokens[:count], logit_rows=run.logit_rows - later_rows, state=first_state)
    second = run._replace(
        tokens=run.tokens[count:],
        start=run.start + count,
        logit_rows=later_rows,
        state=second_state._replace(source=state.target),
        before=[*run.before, *first.tokens][-TOKENS_BEFORE:],
    )
    return first, second
