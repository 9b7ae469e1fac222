"""A set of one model's expert numbers, as the bits of an integer: 14,848 are 2 kB and unite in a microsecond."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np


class ExpertSet:
    __slots__ = ("bits",)

    def __init__(self, bits: int = 0) -> None:
        self.bits = bits

    @classmethod
    def of(cls, numbers: Iterable[int]) -> "ExpertSet":
        return cls(sum(1 << number for number in set(numbers)))

    @classmethod
    def from_mask(cls, mask: "np.ndarray") -> "ExpertSet":
        import numpy as np

        return cls(int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little"))

    @classmethod
    def below(cls, count: int) -> "ExpertSet":
        return cls((1 << count) - 1)

    @classmethod
    def union(cls, sets: Iterable["ExpertSet"]) -> "ExpertSet":
        bits = 0
        for other in sets:
            bits |= other.bits
        return cls(bits)

    def first(self, count: int) -> "ExpertSet":
        """The lowest `count`, or all if there are fewer."""
        if count >= len(self):
            return self
        low, high = 0, self.bits.bit_length()
        while low < high:
            middle = (low + high) // 2
            if (self.bits & ((1 << middle) - 1)).bit_count() < count:
                low = middle + 1
            else:
                high = middle
        return ExpertSet(self.bits & ((1 << low) - 1))

    def mask(self, count: int) -> "np.ndarray":
        """bool [count]"""
        import numpy as np  # the commands start quicker without

        packed = self.bits.to_bytes((max(count, self.bits.bit_length()) + 7) // 8, "little")
        return np.unpackbits(np.frombuffer(packed, np.uint8), count=count, bitorder="little").view(bool)

    def __iter__(self) -> Iterator[int]:
        return iter(self.mask(self.bits.bit_length()).nonzero()[0].tolist())

    def __len__(self) -> int:
        return self.bits.bit_count()

    def __bool__(self) -> bool:
        return bool(self.bits)

    def __contains__(self, number: int) -> bool:
        return bool(self.bits >> number & 1)

    def __or__(self, other: "ExpertSet") -> "ExpertSet":
        return ExpertSet(self.bits | other.bits)

    def __and__(self, other: "ExpertSet") -> "ExpertSet":
        return ExpertSet(self.bits & other.bits)

    def __sub__(self, other: "ExpertSet") -> "ExpertSet":
        return ExpertSet(self.bits & ~other.bits)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExpertSet) and self.bits == other.bits

    def __hash__(self) -> int:
        return hash(self.bits)

    def __repr__(self) -> str:
        return f"ExpertSet({self.bits:#x})"


NONE = ExpertSet()
