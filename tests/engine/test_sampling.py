import numpy as np
import pytest

from gpud.engine.sampling.sampler import Sampler, Sampling
from gpud.errors import GpudError

LOGITS = np.random.default_rng(0).normal(scale=3, size=1003).astype(np.float32)
LOGITS[-1] = LOGITS.max() - 0.5  # in the last, partial block


def sampler(prompt=(), **options):
    return Sampler(Sampling(**options), prompt, seed=1)


def probabilities(temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    odds = np.exp(LOGITS.astype(float) / temperature)
    ranking = np.argsort(-odds)[:top_k]
    ranked = odds[ranking] / odds[ranking].sum()
    kept = ranking[(ranked.cumsum() - ranked < top_p) & (ranked >= min_p * ranked[0])]
    return np.bincount(kept, odds[kept] / odds[kept].sum(), len(odds))


@pytest.mark.parametrize(
    "options",
    [
        *({}, {"temperature": 2}, {"top_k": 3}, {"top_k": 9}, {"top_p": 0.6}, {"min_p": 0.2}),
        *({"top_k": 20, "top_p": 0.7}, {"top_k": 600, "temperature": 9}, {"top_p": 0.02, "temperature": 9}),
        *({"top_p": 0.7, "min_p": 0.1}, {"top_p": 0.99, "min_p": 0.3}),
    ],
    ids=str,
)
def test_draws_follow_the_plain_definition(options):
    draws, one, wanted = 4000, sampler(**options), probabilities(**options)
    counts = np.bincount([one.pick(LOGITS).token for _ in range(draws)], minlength=len(LOGITS))
    assert not counts[wanted == 0].any()
    assert (np.abs(counts - draws * wanted) <= 4 * np.sqrt(draws * wanted) + 3).all()


def test_penalties_follow_the_plain_definition_and_leave_logprobs_alone():
    logits, prompt = LOGITS[:12].copy(), [0, 6, 9]
    options = {"presence_penalty": 0.7, "frequency_penalty": 0.3, "repetition_penalty": 1.4, "logit_bias": {4: 2.5}}
    one, counts = sampler(prompt, temperature=0, logprobs=5, **options), np.zeros(12)
    logprobs = logits - np.log(np.exp(logits).sum())
    for _ in range(100):
        scores = logits + 2.5 * (np.arange(12) == 4)
        seen = (counts > 0) | np.isin(np.arange(12), prompt)
        scores = np.where(seen, np.minimum(scores / 1.4, scores * 1.4), scores) - 0.7 * (counts > 0) - 0.3 * counts
        pick = one.pick(logits)
        assert pick.token == scores.argmax() and pick.logprob == pytest.approx(logprobs[pick.token], abs=1e-5)
        assert [token for token, _ in pick.likeliest] == list(np.argsort(-logprobs)[:5])
        counts[pick.token] += 1
    assert (logits == LOGITS[:12]).all()


@pytest.mark.parametrize("vocab", [1, 7, 256, 257, 201_088])
def test_logprobs_are_exact_with_ties_and_impossible_tokens(vocab):
    logits = np.random.default_rng(vocab).normal(-30, 9, vocab).round().astype(np.float32)
    logits[1:600:2] = logits[1024:2048] = -np.inf
    logprobs, ranking = logits - np.logaddexp.reduce(logits.astype(float)), np.argsort(-logits, kind="stable")[:20]
    pick = sampler(temperature=0, logprobs=20).pick(logits)
    assert [token for token, _ in pick.likeliest] == list(ranking) and pick.token == ranking[0]
    assert [logprob for _, logprob in pick.likeliest] == pytest.approx(logprobs[ranking], abs=2e-6)
    hot = sampler(temperature=100)
    assert np.isfinite(logits[[hot.pick(logits).token for _ in range(50)]]).all()


def test_a_long_answer_remembers_every_token():
    one = sampler([5], temperature=0, repetition_penalty=100)
    logits = np.linspace(2, 1, 700, dtype=np.float32)
    assert [one.pick(logits).token for _ in range(699)] == [n for n in range(700) if n != 5]


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 500, -1])
def test_logits_that_are_not_finite_are_an_error(value, place):
    logits = LOGITS.copy()
    logits[place] = value
    with pytest.raises(GpudError, match="not finite"):
        sampler().pick(logits)


def test_choices_share_a_prompts_penalties_but_not_each_others():
    logits, first = np.float32([4, 3, 2, 1]), sampler([0], temperature=0, repetition_penalty=100)
    choices = [first.fork(choice) for choice in range(2)]
    assert [choice.pick(logits).token for _ in range(2) for choice in choices] == [1, 1, 2, 2]


@pytest.mark.parametrize("top_k", [200, 300])
def test_of_equal_tokens_top_k_keeps_the_lower(top_k):
    logits, one = np.zeros(1000, np.float32), sampler(top_k=top_k, temperature=100)
    logits[-1] = 1
    assert {one.pick(logits).token for _ in range(4000)} == {*range(top_k - 1), 999}


@pytest.mark.parametrize("options", [{}, {"top_p": 0.5}, {"frequency_penalty": 1, "repetition_penalty": 2}], ids=str)
def test_a_choice_goes_on_from_any_of_its_tokens_as_it_would_have(options):
    def picks(choice, output=()):
        one = sampler([3], temperature=3, **options).fork(choice, output)
        return [*output, *(one.pick(LOGITS).token for _ in range(30 - len(output)))]

    whole = picks(2)
    assert all(picks(2, whole[:cut]) == whole for cut in range(30)) and picks(1) != whole
