"""Figures with their 95% intervals."""

import math
from dataclasses import dataclass
from typing import Self

Z = 1.959964  # of the normal distribution


@dataclass(frozen=True)
class Measured:
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, right: int, count: int) -> Self:
        return cls.of_share(right / count, count)

    @classmethod
    def of_share(cls, share: float, count: int) -> Self:
        """With Wilson's interval."""
        centre, size = count * share + Z**2 / 2, count + Z**2
        half = Z * math.sqrt(count * share * (1 - share) + Z**2 / 4)
        return cls(
            share,
            min(max((centre - half) / size, 0), share),
            max(min((centre + half) / size, 1), share),
        )

    def is_below(self, other: "Measured") -> bool:
        return self.high < other.low

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"
