"""How many drafts are checked, on machines whose steps cost what a test says."""

import random

import pytest

from gpud.engine.drafts.policy import HitRate, StepCosts, choose_counts


def chances(rate, count=31):
    return [rate**n for n in range(1, count + 1)]


def measured(seconds_of):
    """The machine changes its speed now and then, and holds some steps up."""
    costs, luck = StepCosts(), random.Random(0)
    for step in range(600):
        tokens, slowdown = luck.choice([1, 2, 4, 8, 16, 32]), (1 + step // 100) * (20 if luck.random() < 0.02 else 1)
        costs.measure(1, tokens, slowdown * seconds_of(tokens))
    return costs


def test_the_likelier_they_are_the_more_are_checked_down_to_none():
    counts = [choose_counts([chances(rate)], 1, 63, StepCosts())[0] for rate in (0.1, 0.4, 0.8, 0.95, 1)]
    assert counts[0] == counts[1] == 0 < counts[2] < counts[3] < counts[4] == 31


@pytest.mark.parametrize(("slope", "counts"), [(0.05, range(5, 32)), (0.45, range(1, 5)), (1.0, [0])])
def test_the_dearer_a_token_has_been_the_fewer_are_checked(slope, counts):
    assert choose_counts([chances(0.7)], 1, 63, measured(lambda tokens: tokens**slope))[0] in counts


def test_sure_drafts_hold_up_another_caller_only_so_long():
    step, costs = [chances(1), []], measured(lambda tokens: tokens**0.3)
    (free, _), (bounded, _) = choose_counts(step, 2, 62, costs), choose_counts(step, 2, 62, costs, most_cost=1.5)
    assert free > 20 and 1.3 < ((2 + bounded) / 2) ** 0.3 < 1.6


def test_drafts_that_seemed_too_dear_are_tried_again():
    costs = measured(lambda tokens: tokens**1.2)
    assert choose_counts([chances(0.95)], 1, 63, costs) == [0]
    for _ in range(1000):
        costs.measure(1, 1, 1.0)
    assert choose_counts([chances(0.95)], 1, 63, costs) != [0]


def test_the_first_step_of_a_shape_and_steps_of_other_sequences_teach_nothing():
    costs = StepCosts()
    for tokens in range(1, 33):
        costs.measure(1, tokens, 100.0**tokens)
    for sequences in [2, 8] * 9:
        costs.measure(sequences, sequences, 1.0)
    assert costs.log_cost(32) == StepCosts().log_cost(32)


def test_the_room_goes_to_the_likeliest():
    assert choose_counts([chances(0.2), chances(0.99), [], chances(0.99)], 4, 6, measured(lambda _: 1)) == [0, 3, 0, 3]


def test_many_streams_are_not_slowed_for_one_that_copies():
    assert choose_counts([chances(1.0), *[[]] * 31], 32, 32, measured(lambda tokens: tokens**0.8))[0] <= 1


def test_a_model_that_recomputes_checks_fewer():
    plain, recurrent = (choose_counts([chances(0.95)], 1, 63, StepCosts(), again)[0] for again in (False, True))
    assert 0 < recurrent < plain


def test_a_hit_rate_leaves_its_prior_and_follows_a_change():
    rate = HitRate(memory=16)
    assert rate.estimate(0.5) == 0.5
    for is_hit, bounds in ((True, (0.85, 1)), (False, (0, 0.15))):
        for _ in range(100):
            rate.count(is_hit)
        assert bounds[0] < rate.estimate(0.5) < bounds[1]
