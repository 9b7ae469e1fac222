"""Drafts in the batcher, over a decoder that checks all that its pages, windows and recurrent states hold."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpud.device.batch import NO_SLOT, step_phase
from gpud.device.interface import LOGIT_ROWS, PAGE_TOKENS, Phase
from gpud.engine.batcher import Batcher
from gpud.engine.model.limits import Limits
from gpud.engine.sampling.sampler import Logits, Sampler, Sampling
from gpud.engine.sequence import Prompt, SequenceGroup
from tests.engine.test_batcher import VOCAB, continued, received, successor
from tests.engine.test_late_masks import only
from tests.support.drafts import Seer
from tests.support.properties import STEADY

KINDS = {
    "pages": {},
    "windows": {"window": 40, "window_pages": 11},
    "states": {"state_slots": 6},
    "both": {"window": 40, "window_pages": 11, "state_slots": 6},
}


def answer_of(sequence):
    return continued(sequence.prompt.tokens, sequence.max_length - len(sequence.prompt.tokens))


class Rig:
    def __init__(self, kind="pages", pages=16, wrong=0.15, seed=0):
        self.limits = Limits(pages * PAGE_TOKENS, pages, 64, 4, **KINDS[kind])
        self.cache, self.windows = np.zeros((pages, PAGE_TOKENS), int), np.zeros((11, PAGE_TOKENS), int)
        self.states, self.steps, self.failures = {}, 0, []
        clock = itertools.count(step=0.05).__next__
        self.batcher = Batcher(
            "test", self.decode, self.limits, self.failures.append, clock, Seer(answer_of, wrong, seed)
        )

    def decode(self, runs, meanwhile):
        meanwhile()
        self.steps += 1
        tokens = sum(len(run.tokens) for run in runs)
        assert tokens <= (LOGIT_ROWS if step_phase(runs) is Phase.DECODE else self.limits.step_tokens)
        for run in runs:
            for position, token in enumerate(run.tokens, run.start):
                page, place = divmod(position, PAGE_TOKENS)
                self.cache[run.pages[page], place] = token
                if self.limits.window:
                    self.windows[run.window_pages[page], place] = token
        logits, written = [], []
        for run in runs:
            text = self.cache[run.pages].ravel()[: run.start + len(run.tokens)].tolist()
            if self.limits.window:
                oldest = max(run.start + 1 - self.limits.window, 0)
                assert self.windows[run.window_pages].ravel()[oldest : len(text)].tolist() == text[oldest:]
            if self.limits.state_slots:
                assert not run.start or self.states[run.state.source] == text[: run.start]
                written.append((run.state.target, text))
                if run.state.saved != NO_SLOT:
                    written.append((run.state.saved, text[: run.start + run.state.saved_after]))
            ends = range(len(text) + 1 - run.logit_rows, len(text) + 1)
            logits += [Logits(np.eye(VOCAB, dtype=np.float32)[successor(text[:end])]) for end in ends]
        assert len(dict(written)) == len(written)
        self.states |= dict(written)
        return logits

    def submit(self, prompt, count, caller="", stops=()):
        group = SequenceGroup(caller, stops)
        group.add(Prompt(prompt, caller), len(prompt) + count, Sampler(Sampling(temperature=0), prompt))
        self.batcher.submit(group)
        return group

    def finish(self):
        assert any(self.batcher.step() is None for _ in range(5000))
        assert not self.failures and self.batcher.pages.free == self.limits.kv_pages
        states = self.batcher._scheduler.states
        assert not states or states.slots.free == self.limits.state_slots

    def reading(self, name):
        return self.batcher.meter.registry.get_sample_value(name)


REQUESTS = st.tuples(
    st.integers(0, 1), st.integers(1, 70), st.integers(1, 90), st.integers(0, 9), st.sampled_from("ab")
)


@pytest.mark.parametrize("kind", KINDS)
@settings(STEADY, max_examples=20)
@given(st.lists(REQUESTS, min_size=1, max_size=7), st.integers(5, 16), st.integers(0, 99))
def test_no_draft_changes_an_answer_or_what_others_find_in_the_caches(kind, requests, pages, seed):
    rig, wanted = Rig(kind, pages, seed=seed), {}
    for theme, length, count, pause, caller in requests:
        prompt = continued([theme], length)  # so a prompt holds the answers to shorter ones
        wanted[rig.submit(prompt, count, caller)] = continued(prompt, count)
        for _ in range(pause):
            rig.batcher.step()
    rig.finish()
    assert {group: received(group) for group in wanted} == wanted


@pytest.mark.parametrize("kind", KINDS)
def test_right_drafts_save_steps_are_counted_and_fill_the_prefix_cache(kind):
    rig = Rig(kind, wrong=0)
    group = rig.submit([1], 200)
    rig.finish()
    assert received(group) == continued([1], 200) and rig.steps < 70
    assert rig.reading("gpud_draft_tokens_total") == rig.reading("gpud_accepted_draft_tokens_total") == 200 - rig.steps
    again = rig.submit([1, *continued([1], 200)], 1)
    rig.finish()
    assert again.sequences[0].reused == 192


@pytest.mark.parametrize("kind", KINDS)
def test_drafts_take_no_page_from_a_full_cache(kind):
    """Both sequences fill their last pages in the same step, so any draft would need one more."""
    rig = Rig(kind, pages=2, wrong=0)
    rig.batcher._drafter.draft = lambda rooms, *_: {one: answer_of(one)[len(one.output) :][:1] for one in rooms}
    prompts = [[token] * (PAGE_TOKENS - 1) for token in (1, 2)]
    groups = [rig.submit(prompt, 9) for prompt in prompts]
    rig.finish()
    assert list(map(received, groups)) == [continued(prompt, 9) for prompt in prompts]


def test_a_stop_token_among_the_drafts_is_the_last():
    answer = continued([1], 60)
    for stop in set(answer):
        rig = Rig(wrong=0, seed=stop)
        group = rig.submit([1], 60, stops={stop})
        rig.finish()
        assert received(group) == answer[: answer.index(stop) + 1]


@pytest.mark.parametrize("kind", ["pages", "states"])
def test_each_row_of_a_constrained_sequence_waits_for_its_own_mask(kind):
    rig, wanted = Rig(kind, wrong=0), continued([1], 30)
    wanted.append(continued([1], 31)[-1] ^ 1)  # here the mask overrules the model, and so the draft
    wanted += continued([1, *wanted], 9)
    group, got = rig.submit([1], len(wanted)), []
    (sequence,) = group.sequences
    sequence.is_constrained = True
    for n, token in enumerate(wanted):
        rig.batcher.allow(sequence, only(token) if n == 30 else np.full(2, 2**32 - 1, np.uint32))
        for _ in range(3):
            rig.batcher.step()
        got += received(group)
        assert got == wanted[: n + 1]
    rig.finish()
    assert rig.steps < 30
