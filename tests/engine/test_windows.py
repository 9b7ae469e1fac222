"""Sliding layers' pages under the scheduler. Here a page holds, for each of its tokens, all the tokens up to that."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gpud.device.interface import PAGE_TOKENS
from gpud.engine.sequence import Prompt, SequenceGroup
from gpud.engine.states import REWRITTEN_TOKENS
from tests.engine.test_scheduler import Rig
from tests.support.properties import STEADY


class WindowRig(Rig):
    """Checks in each step that every token finds its whole window, of its own tokens and its own caller."""

    def __init__(self, window=70, window_pages=24, **limits):
        super().__init__(window=window, window_pages=window_pages, **{"step_tokens": 128} | limits)
        self.memory, schedule = {}, self.scheduler.schedule
        self.scheduler.schedule = lambda: self._compute(schedule())

    def _compute(self, chunks):
        def place(sequence, position):
            page = sequence.window.table(len(sequence.lease.pages))[position // PAGE_TOKENS]
            assert 0 <= page < self.limits.window_pages
            return page, position % PAGE_TOKENS

        def content(sequence, position):
            return sequence.group.caller, sequence.tokens(0, position + 1)

        for sequence, size in chunks:
            self.memory |= {
                place(sequence, n): content(sequence, n) for n in range(sequence.computed, sequence.computed + size)
            }
        for sequence, size in chunks:
            seen = range(max(sequence.computed + 1 - self.limits.window, 0), sequence.computed + size)
            assert all(self.memory[place(sequence, n)] == content(sequence, n) for n in {*seen[::13], seen[-1]})
        return chunks

    def submit(self, tokens, count, caller="one", choices=1):
        group, prompt = SequenceGroup(caller), Prompt(tokens, caller)
        for _ in range(choices):
            group.add(prompt, len(tokens) + count, None)
        self.scheduler.add(group)
        return group

    def ask(self, tokens, count=1, choices=1):
        """Returns how many tokens were prefilled. The answer is `count` zeros."""
        before = self.prefilled
        self.submit(tokens, count, choices=choices)
        self.finish()
        assert self.scheduler.windows.pages.free == self.limits.window_pages
        return self.prefilled - before


def test_a_chat_far_longer_than_the_pages_prefills_only_new_tokens():
    rig, chat = WindowRig(pages=400), [1] * 1500
    rig.ask(chat, 100)
    for turn in range(2, 6):
        chat += [0] * 100 + [turn] * 50
        assert rig.ask(chat, 100) <= 50 + PAGE_TOKENS


def test_a_chat_whose_long_answers_are_rewritten_prefills_only_from_the_last_of_them():
    rig, chat, opening = WindowRig(pages=400, window_pages=16), [1] * 513, [7] * 5
    rig.ask(chat + opening, 700)
    chat += [2] * 70
    assert rig.ask(chat + opening) <= 70 + REWRITTEN_TOKENS + PAGE_TOKENS


def test_the_window_is_kept_where_two_prompts_part_and_for_a_prompts_other_choices():
    rig, system = WindowRig(pages=400), [1] * 330
    rig.ask(system + [2] * 1500)
    rig.ask(system + [3] * 1500)
    assert rig.ask(system + [4] * 1500, choices=2) <= 1500 + 2 * PAGE_TOKENS


REQUESTS = st.tuples(
    st.integers(1, 300), st.integers(0, 99), st.integers(1, 90), st.sampled_from("ab"), st.integers(1, 3)
)


@settings(STEADY, max_examples=30)
@given(st.sampled_from([1, 5, 32, 33, 34, 100]), st.lists(REQUESTS, max_size=6))
def test_crowded_sequences_all_finish_with_their_own_windows(window, requests):
    rig, groups = WindowRig(window, window_pages=11, pages=30), []
    for shared, own, count, caller, choices in requests:
        groups.append((rig.submit([1] * shared + [count] * own, count, caller, choices), count))
        rig.step()
    rig.finish()
    assert all(len(sequence.output) == count for group, count in groups for sequence in group.sequences)
    assert rig.scheduler.windows.pages.free == 11
