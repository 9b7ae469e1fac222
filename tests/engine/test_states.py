"""Recurrent state under the scheduler. Here a slot's state is the list of the tokens that went into it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpud.device.batch import NO_SLOT
from gpud.device.interface import PAGE_TOKENS
from gpud.engine.sequence import Prompt, SequenceGroup
from gpud.engine.states import REWRITTEN_TOKENS
from tests.engine.test_scheduler import Rig
from tests.support.properties import STEADY


class StateRig(Rig):
    """Checks in each step that every run starts from the state of exactly its own tokens and its own caller."""

    def __init__(self, state_slots=8, sequences=6, **limits):
        super().__init__(state_slots=state_slots, sequences=sequences, **limits)
        self.memory, self.steps, schedule = {}, 0, self.scheduler.schedule
        self.scheduler.schedule = lambda: self._compute(schedule())

    def _compute(self, chunks):
        read, written = set(), []
        for sequence, size in chunks:
            slots, start, caller = sequence.state.slots, sequence.computed, sequence.group.caller
            if start:
                assert self.memory[slots.source] == (caller, sequence.tokens(0, start))
                read |= {slots.source} - {slots.target}
            written.append((slots.target, (caller, sequence.tokens(0, start + size))))
            if slots.saved != NO_SLOT:
                assert 0 < slots.saved_after <= size
                written.append((slots.saved, (caller, sequence.tokens(0, start + slots.saved_after))))
        targets = dict(written)
        assert len(targets) == len(written) and not read & targets.keys()
        assert all(0 <= slot < self.limits.state_slots for slot in targets)
        self.memory |= targets
        self.steps += 1
        return chunks

    def submit(self, tokens, count, caller="one", choices=1):
        group, prompt = SequenceGroup(caller), Prompt(tokens, caller)
        for _ in range(choices):
            group.add(prompt, len(tokens) + count, None)
        self.scheduler.add(group)
        return group

    def ask(self, tokens, count=1, caller="one", choices=1):
        """Returns how many tokens were prefilled. The answer is `count` zeros."""
        before = self.prefilled
        self.submit(tokens, count, caller, choices)
        self.finish()
        assert self.scheduler.states.slots.free == self.limits.state_slots
        return self.prefilled - before


def test_a_chat_that_keeps_its_answers_prefills_only_new_tokens():
    rig, chat = StateRig(), [1] * 500
    rig.ask(chat, 300)
    for turn in range(2, 12):
        chat += [0] * 300 + [turn] * 50
        assert rig.ask(chat, 300) <= 50 + PAGE_TOKENS


@pytest.mark.parametrize("length", [500, 512, 513, 517, 528])
def test_a_chat_whose_answers_are_rewritten_prefills_only_from_the_last_of_them(length):
    rig, chat, opening = StateRig(), [1] * length, [7] * 5
    rig.ask(chat + opening, 900)
    for turn in range(2, 8):
        chat += [turn] * 70
        assert rig.ask(chat + opening, 900) <= 70 + REWRITTEN_TOKENS + PAGE_TOKENS


def test_a_state_is_saved_where_two_prompts_part():
    rig, system = StateRig(), [1] * 330
    assert [rig.ask(system + [n] * 200) for n in (2, 3, 4, 5)] == [530, 530, 210, 210]


def test_saving_costs_a_prompt_no_step():
    rig = StateRig(step_tokens=512)
    rig.ask([1] * 512)
    assert rig.steps == 1


def test_choices_share_their_prompt_and_callers_share_nothing():
    rig = StateRig()
    assert rig.ask([1] * 500, 5, choices=20) == 500 + 19 * 20
    assert rig.ask([1] * 500, caller="other") == 500


def test_a_preempted_sequence_goes_on_from_its_last_page():
    rig = StateRig(sequences=2)
    first = rig.submit([1] * 40, 400, choices=2)
    rig.step(200)
    before = rig.prefilled
    rig.submit([2] * 10, 5, "other")
    rig.step()
    assert len(first.waiting) == 1
    rig.finish()
    assert rig.prefilled - before <= 10 + PAGE_TOKENS


REQUESTS = st.tuples(
    st.sampled_from("abc"), st.integers(0, 200), st.integers(1, 90), st.integers(1, 70), st.integers(1, 4)
)


@settings(STEADY, max_examples=40)
@given(st.lists(st.tuples(REQUESTS, st.integers(1, 30), st.booleans()), max_size=12), st.integers(2, 9))
def test_every_run_starts_from_its_own_state_however_scarce_slots_and_pages_are(requests, slots):
    rig = StateRig(slots, pages=24, step_tokens=70)
    for (caller, shared, own, count, choices), steps, cancelled in requests:
        group = rig.submit([1] * shared + [own] * own, count, caller, choices)
        rig.step(steps)
        if cancelled:
            rig.scheduler.finish(group.sequences[0])
    rig.finish()
    assert rig.scheduler.states.slots.free == slots
