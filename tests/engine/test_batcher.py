"""The batcher and its pages, over a decoder whose answer depends on every token that its pages hold."""

import itertools
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpud.device.interface import PAGE_TOKENS
from gpud.engine.batcher import Batcher
from gpud.engine.model.limits import Limits
from gpud.engine.sampling.sampler import BLOCK, Logits, Sampler, Sampling
from gpud.engine.sequence import MAX_UNREAD, Prompt, SequenceGroup
from gpud.errors import GpudError, Unavailable
from tests.support.properties import STEADY

VOCAB = 50


def successor(tokens):
    return zlib.crc32(bytes(list(tokens))) % VOCAB


def continued(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(successor(tokens))
    return tokens[len(prompt) :]


class Rig:
    def __init__(self, pages=8, step_tokens=20, sequences=4, seconds_per_look=0):
        self.cache = np.zeros((pages, PAGE_TOKENS), int)
        self.steps, self.failure, self.causes = [], None, []
        self.limits = Limits(pages * PAGE_TOKENS, pages, step_tokens, sequences)
        clock = itertools.count(step=seconds_per_look).__next__
        self.batcher = Batcher("test", self.decode, self.limits, self.causes.append, clock)

    def decode(self, runs, meanwhile):
        meanwhile()
        if self.failure:
            raise self.failure
        self.steps.append([(run.start, len(run.tokens)) for run in runs])
        for run in runs:
            for position, token in enumerate(run.tokens, run.start):
                self.cache[run.pages[position // PAGE_TOKENS], position % PAGE_TOKENS] = token
        assert sum(run.logit_rows for run in runs) <= self.limits.sequences
        ends = ((run, run.start + len(run.tokens) - back) for run in runs for back in reversed(range(run.logit_rows)))
        held = (self.cache[run.pages].ravel()[:end] for run, end in ends)
        return [Logits(np.eye(VOCAB, dtype=np.float32)[successor(tokens)]) for tokens in held]

    def submit(self, prompt, count, choices=1, caller=""):
        group, shared = SequenceGroup(caller), Prompt(prompt, caller)
        for _ in range(choices):
            group.add(shared, len(prompt) + count, Sampler(Sampling(temperature=0), prompt))
        self.batcher.submit(group)
        return group

    def finish(self):
        assert any(self.batcher.step() is None for _ in range(5000))
        assert self.batcher.pages.free == len(self.cache)


def received(group):
    return [group.events.get().pick.token for _ in range(group.events.qsize())]


@settings(STEADY, max_examples=60)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(1, 80), st.integers(1, 48), st.integers(0, 9), st.sampled_from("abc")),
        max_size=8,
    ),
    st.integers(4, 9),
    st.integers(3, 70),
    st.integers(1, 5),
)
def test_a_sequence_gets_its_own_answer_whatever_runs_beside_it(requests, pages, step_tokens, sequences):
    rig, wanted = Rig(pages, step_tokens, sequences, seconds_per_look=0.1), {}
    for theme, length, count, pause, caller in requests:
        prompt = continued([theme], length)
        wanted[rig.submit(prompt, count, caller=caller)] = continued(prompt, count)
        for _ in range(pause):
            rig.batcher.step()
    rig.finish()
    assert {group: received(group) for group in wanted} == wanted
    assert all(len(step) <= sequences and sum(count for _, count in step) <= step_tokens for step in rig.steps)


def test_a_token_is_sent_once_the_next_step_is_under_way_and_the_first_and_last_at_once():
    def decode(runs, meanwhile):
        before = group.events.qsize()
        logits = rig.decode(runs, meanwhile)
        sent.append((before, group.events.qsize()))
        return logits

    rig, sent = Rig(), []
    rig.batcher = Batcher("test", decode, rig.limits, rig.causes.append)
    group = rig.submit([1], 3)
    for _ in range(3):
        rig.batcher.step()
    assert sent == [(0, 0), (1, 1), (1, 2)] and received(group) == continued([1], 3)


def test_a_long_prompt_comes_in_chunks_beside_decoding():
    rig = Rig()
    rig.submit([1], 5)
    rig.batcher.step()
    rig.submit([2] * 45, 1)
    rig.finish()
    assert rig.steps == [[(0, 1)], [(1, 1), (0, 19)], [(2, 1), (19, 19)], [(3, 1), (38, 7)], [(4, 1)]]


def test_the_youngest_gives_way_when_pages_run_out():
    rig = Rig(pages=2, step_tokens=100)
    old, young = rig.submit([1] * 31, 4), rig.submit([2] * 20, 4)
    rig.finish()
    assert rig.steps == [[(0, 31), (0, 20)], [(31, 1), (20, 1)], [(32, 1)], [(33, 1)], [(0, 22)], [(22, 1)]]
    assert (received(old), received(young)) == (continued([1] * 31, 4), continued([2] * 20, 4))


def test_choices_and_later_requests_reuse_a_prompt():
    rig = Rig(step_tokens=200)
    groups = [rig.submit([3] * 70, 1, choices=3)]
    rig.finish()
    groups += [rig.submit([3] * 64, 1), rig.submit([4] + [3] * 69, 1)]
    rig.finish()
    assert [sequence.reused for group in groups for sequence in group.sequences] == [0, 64, 64, 32, 0]


def test_a_request_that_is_given_up_frees_its_place():
    rig = Rig(sequences=1)
    running, waiting, last = (rig.submit([n], 100) for n in range(3))
    rig.batcher.step()
    rig.batcher.cancel(running.sequences + waiting.sequences)
    rig.finish()
    assert [len(received(group)) for group in (running, waiting, last)] == [1, 0, 100]


@pytest.mark.parametrize("moment", ["decode", "pick"])
@pytest.mark.parametrize("calls", range(4))
def test_a_caller_may_leave_at_any_moment(moment, calls):
    def leave_in(name, function):
        def wrapped(*arguments):
            if name == moment and next(counter) == calls:
                rig.batcher.cancel(leaving.sequences)
            return function(*arguments)

        return wrapped

    rig, counter = Rig(), itertools.count()
    rig.batcher = Batcher("test", leave_in("decode", rig.decode), rig.limits, rig.causes.append)
    leaving, staying = rig.submit([1] * 33, 100), rig.submit([1] * 33, 9)
    sampler = leaving.sequences[0].sampler
    sampler.pick = leave_in("pick", sampler.pick)
    rig.finish()
    assert len(received(leaving)) <= calls and received(staying) == continued([1] * 33, 9)


@pytest.mark.parametrize("error", [GpudError("no way"), IndexError("no way")])
def test_an_error_in_sampling_ends_only_that_request(error):
    def pick(*_):
        raise error

    rig = Rig()
    broken, other = rig.submit([1], 5, choices=2), rig.submit([2], 5)
    broken.sequences[0].sampler.pick = pick
    rig.finish()
    with pytest.raises(GpudError, match="no way"):
        rig.batcher.receive(broken, 0)
    assert broken.events.empty() and received(other) == continued([2], 5) and not rig.causes


def test_a_request_pauses_while_its_reader_is_behind_and_loses_nothing():
    rig = Rig(pages=40)
    slow, other = rig.submit([1], 2 * MAX_UNREAD), rig.submit([2], 9)
    assert any(rig.batcher.step() for _ in range(5000))
    assert MAX_UNREAD <= slow.events.qsize() <= MAX_UNREAD + 1 and received(other) == continued([2], 9)
    tokens = []
    while rig.batcher.step() is not None:
        tokens += received(slow)
    assert tokens + received(slow) == continued([1], 2 * MAX_UNREAD)


def test_a_prefix_is_found_only_by_the_caller_who_sent_it():
    rig, reused = Rig(pages=16), []
    for caller in ("a", "b", "a", "b", "c"):
        group = rig.submit([3] * 70, 1, caller=caller)
        rig.finish()
        reused.append(group.sequences[0].reused)
    assert reused == [0, 0, 64, 64, 0]


def test_a_missing_expert_fails_requests_and_any_other_error_the_instance():
    rig = Rig(sequences=1)
    groups, rig.failure = [rig.submit([1] * 40, 3) for _ in range(2)], Unavailable("no copy")
    rig.finish()
    assert [str(group.events.get_nowait()) for group in groups] == ["no copy"] * 2
    group, rig.failure = rig.submit([1] * 40, 3), None
    rig.finish()
    assert received(group) == continued([1] * 40, 3)

    group, rig.failure = rig.submit([1], 3), MemoryError("gone")
    rig.finish()
    assert str(group.events.get_nowait()) == "the instance failed: MemoryError: gone"
    assert rig.causes == ["MemoryError: gone"]
    with pytest.raises(Unavailable, match="gone"):
        rig.submit([1], 3)


def test_the_meter_counts_each_token_once_and_each_failed_request_once():
    rig = Rig(pages=4)
    reading, prompt = rig.batcher.meter.registry.get_sample_value, list(range(PAGE_TOKENS + 1))
    for first in (1, 2):  # too much for the cache together, so one is computed twice
        rig.submit([first, *prompt], 2 * PAGE_TOKENS)
    rig.finish()
    assert sum(start == 0 or count > 1 for step in rig.steps for start, count in step) > 2
    assert reading("gpud_prompt_tokens_total") == 2 * (PAGE_TOKENS + 2)
    assert reading("gpud_output_tokens_total") == 4 * PAGE_TOKENS
    assert reading("gpud_time_to_first_token_seconds_count") == 2
    assert reading("gpud_inter_token_latency_seconds_count") == 4 * PAGE_TOKENS - 2

    for _ in range(2):
        rig.submit(prompt, 1)
        rig.finish()
    assert reading("gpud_cached_prompt_tokens_total") == PAGE_TOKENS

    rig.submit(prompt, 1, choices=2)
    rig.batcher.cancel(rig.submit(prompt, 1).sequences)
    assert rig.batcher.load() == (0, 2)
    rig.batcher.close("stopped")
    assert reading("gpud_request_failures_total") == 1 and rig.batcher.load() == (0, 0)


@pytest.mark.parametrize(
    "sampling", [Sampling(temperature=0), Sampling(top_k=9, top_p=0.8), Sampling(logit_bias={3: 9}, logprobs=4)]
)
def test_a_survey_that_comes_with_the_logits_changes_no_pick(sampling):
    row = np.random.default_rng(0).standard_normal(5 * BLOCK + 3, np.float32)
    alone, helped = (Sampler(sampling, [], seed=1) for _ in range(2))
    for _ in range(20):
        assert helped.pick(row, np.maximum.reduceat(row, range(0, len(row), BLOCK))) == alone.pick(row)
    row[700] = np.nan
    with pytest.raises(GpudError, match="not finite"):
        helped.pick(row, np.maximum.reduceat(row, range(0, len(row), BLOCK)))


@settings(STEADY, max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 150), st.booleans(), st.sampled_from("ab")), min_size=1, max_size=6))
def test_prompts_are_scored_once_and_in_order_through_cached_pages_and_preemption(requests):
    rig, text, groups = Rig(pages=6), continued([1], 150), []
    for length, scored, caller in requests:
        groups.append(SequenceGroup(caller))
        sampler = Sampler(Sampling(temperature=0, logprobs=1), ())
        groups[-1].add(Prompt([1, *text[: length - 1]], caller), length + 2, sampler, scored)
        rig.batcher.submit(groups[-1])
        for _ in range(12):
            rig.batcher.step()
    rig.finish()
    for (length, scored, _), group in zip(requests, groups, strict=True):
        picks = [group.events.get().pick for _ in range(group.events.qsize())]
        wanted = continued([1], length + 1)[0 if scored else length - 1 :]
        assert [pick.token for pick in picks] == [pick.likeliest[0][0] for pick in picks] == wanted
