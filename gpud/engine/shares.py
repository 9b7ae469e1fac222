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

    Only what they hold beyond an equal share, and beyond what the taker will then have, counts. So they have no right
    to take it back.
    """
    equal_share = (free + own + sum(others)) // (len(others) + 1)
    level = max(equal_share, own + needed)
    return free + sum(held - level for held in others if held > level) >= needed
