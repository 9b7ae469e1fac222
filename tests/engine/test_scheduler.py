"""The scheduler alone, with a clock that each step moves on."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpud.device.interface import PAGE_TOKENS, Phase
from gpud.engine.model.limits import Limits
from gpud.engine.scheduler import MAX_PROMPT_TOKENS, MAX_SEQUENCES, SHARED_SECONDS, STALLED_SECONDS, BatchScheduler
from gpud.engine.sequence import MAX_UNREAD, Prompt, SequenceGroup, SequenceStatus, pages_held
from gpud.errors import Busy
from tests.support.properties import STEADY


class Rig:
    def __init__(self, pages=1000, step_tokens=128, sequences=16, step_seconds=0.01, **limits):
        self.now, self.step_seconds, self.prompts, self.prefilled = 0.0, step_seconds, 0, 0
        self.limits = Limits(pages * PAGE_TOKENS, pages, step_tokens, sequences, **limits)
        self.scheduler = BatchScheduler(self.limits, lambda: self.now)

    def add(self, caller, length, count, choices=1, prompts=1, start=(), has_moved=False):
        """Beyond `start`, no two prompts are alike."""
        group = SequenceGroup(caller)
        group.has_moved = has_moved
        for _ in range(prompts):
            self.prompts += 1
            prompt = Prompt([*start, *[self.prompts] * length], caller)
            for _ in range(choices):
                group.add(prompt, len(prompt.tokens) + count, None)
        self.scheduler.add(group)
        return group

    def step(self, times=1):
        for _ in range(times):
            chunks = self.scheduler.schedule()
            assert len(chunks) <= self.limits.sequences
            assert sum(chunk.size for chunk in chunks) <= self.limits.step_tokens
            for chunk in chunks:
                sequence = chunk.sequence
                assert sequence.status is SequenceStatus.RUNNING and not sequence.missing_pages and chunk.size > 0
                self.prefilled += chunk.size if sequence.phase is Phase.PREFILL else 0
                self.scheduler.advance(chunk)
                if not sequence.uncomputed:
                    self.scheduler.append(sequence, sequence.choice)
            self.now += self.step_seconds
        return chunks

    def finish(self, most=5000):
        for steps in range(most):
            if not self.scheduler.groups():
                assert self.scheduler.pages.free == self.limits.kv_pages
                return steps
            assert self.step()
        pytest.fail("the requests never finish")


def generated(group):
    return sum(len(sequence.output) for sequence in group.sequences)


HOGS = {
    "many choices": lambda rig: [rig.add("hog", 5, 900, choices=128)],
    "many prompts": lambda rig: [rig.add("hog", 200, 900, prompts=128)],
    "a prompt that fills the cache": lambda rig: [rig.add("hog", 31_990, 5)],
    "many choices of a long prompt": lambda rig: [rig.add("hog", 9000, 900, choices=128)],
    "several requests": lambda rig: [rig.add("hog", 5, 900, choices=128) for _ in range(4)],
}


@pytest.mark.parametrize("caller", ["hog", "other"])
@pytest.mark.parametrize("head_start", [1, 90])
@pytest.mark.parametrize("hog", HOGS)
def test_a_newcomer_gets_a_token_in_every_step_from_its_first(hog, head_start, caller):
    rig = Rig()
    HOGS[hog](rig)
    rig.step(head_start)
    newcomer = rig.add(caller, 10, 40)
    for count in range(1, 41):
        rig.step()
        assert generated(newcomer) == count


def test_a_key_with_many_requests_is_one_caller():
    rig = Rig()
    many = [rig.add("many", 5, 900) for _ in range(100)]
    rig.step(5)
    wide, narrow = rig.add("one", 5, 900, choices=128), rig.add("one", 5, 900, choices=5)
    rig.step(20)
    assert (sum(len(group.running) for group in many), len(wide.running), len(narrow.running)) == (8, 4, 4)
    before = rig.prefilled
    rig.step(20)
    assert rig.prefilled == before  # the shares have settled


def test_callers_share_the_cache_equally():
    rig = Rig(pages=40)
    first = rig.add("first", 100, 25, prompts=50)
    rig.step(10)
    second = rig.add("second", 100, 25, prompts=50)
    rig.step(10)
    assert pages_held(first.running) == pages_held(second.running) == 20


def test_steps_are_short_and_shared_only_while_callers_meet():
    def counts():
        return sorted(chunk.size for chunk in rig.step())

    rig = Rig(shared_prompt_tokens=32)
    rig.add("first", 9000, 1)
    assert counts() == [128]
    rig.add("second", 35, 1)
    assert [counts() for _ in range(4)] == [[16, 16], [16, 16], [3, 3], [32]]
    rig.now += SHARED_SECONDS
    assert counts() == [128]


def test_a_run_of_tiny_requests_holds_nobody_back():
    rig = Rig()
    wide = rig.add("wide", 1, 900, choices=8)
    rig.step()
    for _ in range(20):
        rig.add("tiny", 1, 1)
        rig.step()
    assert generated(wide) >= 8 + 10 * 8


def test_a_lone_callers_equal_requests_run_in_order():
    rig, order = Rig(), []
    groups = [rig.add("", 200, 3) for _ in range(40)]
    while rig.scheduler.groups():
        rig.step()
        order += [group for group in groups if generated(group) and group not in order]
    assert order == groups and rig.prefilled == 40 * 200


def test_a_lone_callers_like_requests_do_not_preempt_each_other_for_pages():
    rig, lengths = Rig(pages=100), [330, 330, 330, 290, 290] * 6
    for length in lengths:
        rig.add("", length, 20)
    rig.finish()
    assert rig.prefilled == sum(lengths)


def test_the_common_start_of_a_burst_of_prompts_is_computed_about_once():
    rig = Rig()
    for _ in range(40):
        rig.add("", 40, 3, start=[0] * 320)
    rig.finish()
    assert rig.prefilled <= 320 + 128 + 40 * 40


def test_a_preempted_prompt_is_not_computed_again():
    rig = Rig(pages=100)
    rig.add("hog", 3190, 5)
    for _ in range(20):
        rig.step()
        rig.add("other", 10, 3)
        rig.step(3)
    rig.finish()
    assert rig.prefilled <= 3190 + 20 * (10 + PAGE_TOKENS)


def test_a_request_that_needs_the_whole_cache_finishes_among_endless_small_ones():
    rig, small = Rig(pages=100, step_seconds=0.5), []
    large = rig.add("large", 3150, 50)
    while large.sequences[0].status is not SequenceStatus.FINISHED:
        if sum(bool(group.running or group.waiting) for group in small) < 2:
            small.append(rig.add("small", 300, 7))
        rig.step()
        assert rig.now < 1000
    assert len(small) > rig.now / rig.step_seconds / 10


def test_two_that_do_not_fit_together_take_ever_fewer_turns():
    rig = Rig(pages=100, step_seconds=0.5)
    groups = [rig.add(caller, 2000, 1000) for caller in "ab"]
    rig.step(100)
    assert all(map(generated, groups))
    assert rig.finish() < 2 * 1000 + 100


def test_a_reader_that_has_stopped_gives_way_to_anyone():
    rig = Rig(sequences=1)
    stalled, other = rig.add("", 5, 50), rig.add("", 5, 50)
    rig.step()
    for _ in range(MAX_UNREAD):
        stalled.events.put(None)
    assert not rig.step()
    rig.now += STALLED_SECONDS
    rig.step(50)
    assert (generated(stalled), generated(other)) == (1, 50) and not rig.step()
    stalled.events.get()
    rig.finish()


@pytest.mark.parametrize(
    ("requests", "length", "choices"), [(MAX_SEQUENCES // 128, 1, 128), (4, MAX_PROMPT_TOKENS // 4, 1)]
)
def test_each_callers_line_has_a_bound(requests, length, choices):
    rig = Rig()
    groups = [rig.add("full", length, 1, choices) for _ in range(requests)]
    with pytest.raises(Busy, match="try again"):
        rig.add("full", 1, 1)
    rig.add("other", 1, 1)
    for sequence in groups[0].sequences:
        rig.scheduler.finish(sequence)
    rig.add("full", 1, 1)


REQUESTS = st.tuples(
    st.sampled_from("abc"), st.integers(1, 200), st.integers(1, 56), st.integers(1, 5), st.integers(0, 9)
)


@settings(STEADY, max_examples=60)
@given(st.lists(REQUESTS, max_size=10), st.integers(8, 30), st.integers(8, 200), st.integers(1, 9), st.floats(0, 2))
def test_every_step_makes_progress_and_little_is_computed_twice(requests, pages, step_tokens, sequences, seconds):
    rig, tokens = Rig(pages, step_tokens, sequences, seconds), 0
    for caller, length, count, choices, pause in requests:
        rig.add(caller, length, count, choices)
        tokens += choices * (length + count)
        rig.step(pause + 1)
    rig.finish()
    assert rig.prefilled <= 3 * tokens


def test_a_request_from_another_instance_does_not_queue_again():
    rig = Rig(sequences=1)
    running = rig.add("one", 5, 3)
    rig.step()
    waiting, moved = rig.add("one", 5, 3), rig.add("one", 5, 3, has_moved=True)
    rig.step(5)
    assert [generated(group) for group in (running, moved, waiting)] == [3, 3, 0]
