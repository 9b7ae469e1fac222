"""Decides which of an expert's holders computes each (token, expert) pair of a layer. Pure."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from gpud.protocol.wire import Peer

LONG_CALL_TOKENS = 64
"""Up to so many, each token's experts are shared among their holders. Beyond, the tokens are, which sends less."""
MESSAGE_SECONDS = 50e-6
"""What one more call costs its sender."""
_GOLDEN_RATIO = 0.618034
_MOST_PLANS = 4096


class Holder(NamedTuple):
    """A worker with some of a layer's experts."""

    peer: Peer | None
    """None for the caller itself."""
    held: np.ndarray
    """bool [E]"""
    expert_seconds: float
    """For one expert and one token."""
    delay: float = 0.0
    """What the way there and back adds."""


class Share(NamedTuple):
    peer: Peer | None
    ids: np.ndarray
    """[T,K], with -1 for the pairs of others."""


class Division:
    """One layer's holders, the preferred first, and what follows from them for any call.

    In a short call a token's shares depend on its own experts alone. Its sum is then added up in the same order
    whatever else is in the step, drafts included.
    """

    def __init__(self, holders: Sequence[Holder], experts: int, caller: int) -> None:
        self._holders, self._caller = holders, caller
        self._nobody = len(holders)
        held = np.array([holder.held for holder in holders], bool).reshape(len(holders), experts)
        self._gaps = not held.any(0).all()
        self.lends = any(holder.peer is None and (held.sum(0)[holder.held] > 1).any() for holder in holders)
        """Whether a peer shares any of the caller's experts."""
        self._choices = [tuple(np.flatnonzero(column).tolist()) for column in held.T]
        """By expert: its holders."""
        self._plans: dict[tuple[tuple[int, ...], ...], list[int]] = {}
        self._only = None
        """If no expert has two holders: [holders + 1, E + 1], which turns ids into each one's, and nobody's last."""
        if held.sum(0).max() <= 1:
            self._only = np.full((len(holders) + 1, experts + 1), -1, np.int32)
            self._only[:, :experts] = np.where([*held, ~held.any(0)], np.arange(experts), -1)
        self._whole = len(holders) == 1 and not self._gaps

    def divide(self, ids: np.ndarray) -> tuple[list[Share], np.ndarray | None]:
        """Give each pair of ids [T,K] to one holder. Returns the shares, and the pairs that nobody holds."""
        if self._whole:
            return [Share(self._holders[0].peer, ids)], None
        if self._only is not None:
            parts = self._only.take(ids, 1)
        elif len(ids) <= LONG_CALL_TOKENS:
            parts = self._share_experts(ids)
        else:
            parts = self._share_tokens(ids)
        nothing = b"\xff" * ids.nbytes  # comparing bytes takes a tenth of the time of a NumPy reduction
        shares = [Share(h.peer, parts[n]) for n, h in enumerate(self._holders) if parts[n].tobytes() != nothing]
        return shares, parts[-1] if self._gaps and parts[-1].tobytes() != nothing else None

    def _share_experts(self, ids: np.ndarray) -> np.ndarray:
        choices, size, top_k = self._choices, ids.size, ids.shape[1]
        parts = [-1] * ((self._nobody + 1) * size)
        for token, experts in enumerate(ids.tolist()):
            # Those with the fewest holders first. Then by number, so that tokens mostly agree on who reads an expert.
            pairs = sorted([(len(choices[e]), choices[e], e, k) for k, e in enumerate(experts) if e >= 0])
            for (_, _, expert, k), holder in zip(pairs, self._plan(tuple([pair[1] for pair in pairs])), strict=True):
                parts[holder * size + token * top_k + k] = expert
        return np.array(parts, np.int32).reshape(-1, *ids.shape)

    def _plan(self, choices: tuple[tuple[int, ...], ...]) -> list[int]:
        """For each of a token's experts, the holder that would have it done soonest."""
        if plan := self._plans.get(choices):
            return plan
        holders, plan = self._holders, []
        free_at = [holder.delay for holder in holders]
        entry = [MESSAGE_SECONDS if holder.peer else 0.0 for holder in holders]
        for candidates, same in groupby(choices):
            chosen = []
            for _ in same:
                best = min(candidates, key=lambda n: free_at[n] + entry[n] + holders[n].expert_seconds, default=None)
                if best is not None:
                    free_at[best], entry[best] = free_at[best] + holders[best].expert_seconds, 0.0
                chosen.append(self._nobody if best is None else best)
            plan += sorted(chosen)
        if len(self._plans) < _MOST_PLANS:
            self._plans[choices] = plan
        return plan

    def _share_tokens(self, ids: np.ndarray) -> np.ndarray:
        """By speed, with multiples of the golden ratio as lots: they spread evenly, and the same for the same call."""
        reach = np.cumsum([holder.held / holder.expert_seconds for holder in self._holders], 0)[:, ids]  # [P,T,K]
        lots = (np.arange(len(ids)) + self._caller % 1024) * _GOLDEN_RATIO % 1
        chosen = (reach <= lots[:, None] * reach[-1]).sum(0)
        return np.where(chosen == np.arange(self._nobody + 1)[:, None, None], ids, -1)
