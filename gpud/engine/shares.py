"""The arithmetic of fair shares. Pure."""

from collections.abc import Collection, Mapping
from typing import TypeVar

Holder = TypeVar("Holder")


def divide(total: int, demands: Mapping[Holder, int]) -> dict[Holder, int]:
    """Equal parts, except that what one does not need goes to the others."""
    parts = {}
    for served, holder in enumerate(sorted(demands, key=demands.__getitem__)):
        equal_part = -(-total // (len(demands) - served))
        parts[holder] = min(demands[holder], equal_part)
        total -= parts[holder]
    return parts


def can_take(needed: int, free: int, own: int, others: Collection[int]) -> bool:
    """Whether one who holds `own` may take what it lacks from those who hold the most.

    Up to an equal share, it may take whatever others hold beyond theirs. Past that, only from those who would still
    hold clearly more than it does: they have no right to take it back, and near equals do not preempt each other.
    """
    equal_share = (free + own + sum(others)) // (len(others) + 1)
    level = equal_share if own + needed <= equal_share else own + 2 * needed - 1
    return free + sum(held - level for held in others if held > level) >= needed
