"""How many tokens were routed to each expert."""

import threading
from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np

from gpud.control.decide.rows import ModelRow


class ExpertTraffic:
    """The routers' counts, by model. It has a lock of its own, so that counting waits for no decision and no disk."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: dict[int, Counter[int]] = {}
        self._recent: dict[int, np.ndarray] = {}

    def count(self, model: ModelRow | None, counts: Mapping[int, int]) -> None:
        """`counts` is by expert number. It comes from outside, so what cannot be true is left out."""
        if model is None or model.pinned is None or not model.pinned.footprint.experts:
            return
        experts = model.pinned.footprint.experts
        counts = {expert: tokens for expert, tokens in counts.items() if 0 <= expert < experts and 0 < tokens < 2**53}
        with self._lock:
            self._totals.setdefault(model.id, Counter()).update(counts)
            self._recent.setdefault(model.id, np.zeros(experts))[list(counts)] += list(counts.values())

    def totals(self, model: int) -> Counter[int]:
        """By expert number, since the controller started."""
        with self._lock:
            return self._totals.get(model, Counter()).copy()

    def recent(self, model: int) -> np.ndarray | None:
        """[experts], since the last `start_afresh`, and fading."""
        with self._lock:
            return self._recent[model].copy() if model in self._recent else None

    def start_afresh(self, model: int) -> None:
        with self._lock:
            self._recent.pop(model, None)

    def fade(self, factor: float, existing: Collection[int]) -> list[int]:
        """Also forgets the models that are gone. Returns those with recent traffic."""
        with self._lock:
            self._totals = {model: tokens for model, tokens in self._totals.items() if model in existing}
            self._recent = {model: factor * tokens for model, tokens in self._recent.items() if model in existing}
            return list(self._recent)
