"""What each of D members gets of a layer of E experts in S typical steps, by the rules of `experts/division.py`."""

from typing import NamedTuple

import numpy as np

from gpud.speed.work import PROMPT


class Loads(NamedTuple):
    """Each is [S, D]."""

    pairs: np.ndarray
    experts: np.ndarray
    """Those whose weights it reads."""
    tokens: np.ndarray


def owners_by_token(ids: np.ndarray, options: np.ndarray, seconds: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """Gives each of a token's experts to the member that would have it done soonest. ids and the result are [..., K].

    bool options [E, D] has who may compute each expert, which takes seconds [D], once lags [D] have passed.
    """
    if options.sum(1).max() < 2:
        only: np.ndarray = options.argmax(1)[ids]
        return only
    members = options.shape[1]
    _, kinds = np.unique(np.packbits(options, 1), axis=0, return_inverse=True)
    turns = options.sum(1) * len(options) - kinds.ravel()  # those with the fewest holders first
    order = np.argsort(turns[ids] * len(options) + ids)
    ordered = np.take_along_axis(ids, order, -1).reshape(-1, ids.shape[-1])
    free_at, tokens, chosen = np.tile(lags, (len(ordered), 1)), np.arange(len(ordered)), np.empty_like(ordered)
    for pick, experts in enumerate(ordered.T):
        chosen[:, pick] = best = np.where(options[experts], free_at + seconds, np.inf).argmin(1)
        free_at[tokens, best] += seconds[best]
    # Among experts with the same holders the lower numbers go to the first, so tokens mostly agree on who reads which.
    chosen = np.sort(turns[ordered] * members + chosen) % members
    owners = np.empty_like(ids)
    np.put_along_axis(owners, order, chosen.reshape(ids.shape), -1)
    return owners


def decoding_loads(ids: np.ndarray, owners: np.ndarray, experts: int, members: int) -> Loads:
    """ids and owners are [S, T, K]."""
    steps, tokens, _ = ids.shape
    step = np.arange(steps)[:, None, None]
    read, served = np.zeros((steps, members, experts), bool), np.zeros((steps, members, tokens), bool)
    read[step, owners, ids] = served[step, owners, np.arange(tokens)[:, None]] = True
    pairs = np.bincount((step * members + owners).ravel(), minlength=steps * members)
    return Loads(pairs.reshape(steps, members), read.sum(2), served.sum(2))


def prompt_loads(counts: np.ndarray, options: np.ndarray, weights: np.ndarray, top_k: int, chunks: int) -> Loads:
    """An expert's counts [S, E] tokens are divided among its options [E, D] by their weights [D], a chunk at a time."""
    pull = options * weights
    parts = pull / np.maximum(pull.sum(1, keepdims=True), 1e-300)
    pairs = counts @ parts
    # A token draws one lot for all its experts, so a member gets no more tokens than its largest part of any expert.
    most = np.maximum(PROMPT.tokens * parts.max(0), 1e-9)
    tokens = most * (1 - np.maximum(1 - pairs / (most * top_k), 0) ** top_k)
    experts, members = parts.nonzero()
    reads = -chunks * np.expm1(-counts[:, experts] * parts[experts, members] / chunks)  # once in each chunk that has it
    return Loads(pairs, reads @ np.eye(len(weights))[members], tokens)
