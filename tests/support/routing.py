"""The experts that the real Granite model picked for each token, and how caches would have served them."""

import math
import random
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from gpud.experts.cache import policy
from tests.support.daemons import DATA

RECORDING = DATA / "granite" / "routing.npz"
TUNING = ("story", "python", "algebra", "german", "json", "history", "shell", "recipe")
JUDGING = ("contract", "rust", "chinese", "sql", "medicine", "html", "spanish", "physics")
"""The expert cache's policy was tuned on the first kinds of text alone."""

LAYERS, EXPERTS = 24, 32
DECIDE_EVERY = 2
"""Steps. The cache's thread decides a few times in each tenth of a second."""


class Replay(NamedTuple):
    hit_rate: float
    copies: float
    """For each step."""


def recorded_reads(kinds, top_k=8):
    """[steps, LAYERS * top_k]: the expert numbers that one stream reads, in one text after another."""
    with np.load(RECORDING) as recording:
        ids = np.concatenate([recording[kind] for kind in kinds])[:, :, :top_k]
    return (ids + EXPERTS * np.arange(LAYERS)[:, None]).reshape(len(ids), -1)


def hot_set(reads, slots):
    return np.argsort(-np.bincount(reads.ravel(), minlength=LAYERS * EXPERTS), kind="stable")[:slots]


def replay_fixed(reads, start):
    return Replay(np.isin(reads, start).mean(), 0.0)


def replay_policy(reads, start, half_life=policy.HALF_LIFE, margin=policy.MARGIN):
    """Every cache begins with the experts in `start`, and a copy serves from the step after it was asked for."""
    cached, heat, hits, copies = np.isin(np.arange(LAYERS * EXPERTS), start), np.zeros(LAYERS * EXPERTS), 0, 0
    for steps in reads.reshape(-1, DECIDE_EVERY * reads.shape[1]):
        hits += cached[steps].sum()
        heat = policy.reheat(heat, np.bincount(steps, minlength=len(heat)), np.array(DECIDE_EVERY), half_life)
        swap = policy.choose(heat, cached, np.ones_like(cached), len(start), most=32, margin=margin)
        cached[swap.evicted], cached[swap.admitted] = False, True
        copies += len(swap.admitted)
    return Replay(hits / reads.size, copies / len(reads))


def replay_lru(reads, start, copies_per_step=math.inf):
    """Where it may not copy every miss, it copies a random part of them."""
    cached, chance, hits, copies = OrderedDict.fromkeys(start[::-1].tolist()), random.Random(0), 0, 0
    for done, step in enumerate(reads.tolist(), 1):
        missed = [number for number in step if number not in cached]
        for number in cached.keys() & step:
            cached.move_to_end(number)
            hits += 1
        for number in chance.sample(missed, int(min(len(missed), done * copies_per_step - copies))):
            cached.popitem(last=False)
            cached[number] = None
            copies += 1
    return Replay(hits / reads.size, copies / len(reads))


def replay_optimum(reads, start):
    """Belady's rule, which knows the future: of what it has and what was just read, keep what is needed soonest."""
    following, next_read = np.empty_like(reads), np.full(LAYERS * EXPERTS, len(reads))
    for step in reversed(range(len(reads))):
        following[step], next_read[reads[step]] = next_read[reads[step]], step
    cached, hits, copies = start, 0, 0
    for step, numbers in enumerate(reads):
        missed = np.setdiff1d(numbers, cached)
        next_read[numbers] = following[step]
        options = np.concatenate([cached, missed])
        kept = np.argsort(next_read[options], kind="stable")[: len(start)]
        cached, hits, copies = options[kept], hits + len(numbers) - len(missed), copies + (kept >= len(start)).sum()
    return Replay(hits / reads.size, copies / len(reads))
