import random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gpud.engine.drafts.drafter import Drafter
from gpud.engine.drafts.ngrams import LONGEST_MATCH, Ngrams, find_match
from gpud.engine.sequence import Prompt, SequenceGroup
from tests.support.properties import STEADY


def sequence_of(prompt, output):
    group = SequenceGroup()
    group.add(Prompt(prompt), 10**6, None)
    for token in output:
        group.sequences[0].append(token)
    return group.sequences[0]


def replay(prompt, answer, drafter=None):
    """The steps that the answer takes, and the drafts that they check."""
    drafter, sequence, steps, drafted = drafter or Drafter(), sequence_of(prompt, answer[:1]), 0, 0
    while len(sequence.output) < len(answer):
        sequence.computed = sequence.length - 1
        drafts = drafter.draft({sequence: 31}, 63, False).get(sequence, [])
        steps, drafted = steps + 1, drafted + len(drafts)
        for draft, token in zip([*drafts, None], answer[len(sequence.output) :], strict=False):
            sequence.append(token)
            if draft != token:
                break
    return steps, drafted


TEXTS = st.lists(st.integers(0, 2), min_size=1, max_size=90)


@settings(STEADY, max_examples=60, deadline=None)
@given(TEXTS, TEXTS, st.integers(0, 99))
def test_the_longest_match_is_found(prompt, output, place):
    text = prompt + output
    source, length = find_match(np.array(prompt, np.int32), np.array(output, np.int32), place)
    ends = [(n, end) for n in range(1, LONGEST_MATCH + 1) for end in range(n, len(text))]
    assert length == max((n for n, end in ends if text[end - n : end] == text[-n:]), default=0)
    assert source < len(text) and text[source - length : source] == text[len(text) - length :]


def test_a_loop_is_drafted_past_the_end_of_the_text():
    assert Ngrams().propose(sequence_of([1, 2, 3] * 20, [1]), 8).tokens == [2, 3, 1, 2, 3, 1, 2, 3]


def test_an_edited_copy_takes_few_steps():
    text = random.Random(0).choices(range(100), k=600)
    steps, _ = replay(text, [777 if n % 60 == 59 else token for n, token in enumerate(text)])
    assert steps < 600 / 5


def test_text_whose_matches_lead_nowhere_gets_few_drafts_whatever_others_have_copied():
    luck, drafter = random.Random(0), Drafter()
    replay([*range(900)], [*range(900)], drafter)
    prompt, answer = luck.choices(range(20), k=300), luck.choices(range(20), k=600)
    _, drafted = replay(prompt, answer, drafter)
    assert drafted == replay(prompt, answer)[1] < len(answer) / 10
