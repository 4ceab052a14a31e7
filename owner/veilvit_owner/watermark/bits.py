"""The construction of Chen, Zhu, Gu and Sakurai: keys A and D turn activations into a mark."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

BITS = 512
MATCH_BELOW = 0.1  # of the bits wrong
_STEPS, _RATE = 2000, 0.4


def normal(random: np.random.Generator, *shape: int) -> Tensor:
    """Not from torch's generator, whose seed has only 32 bits."""
    return torch.from_numpy(random.standard_normal(shape, np.float32))


class BitKeys(NamedTuple):
    a: Tensor  # (bits, activations)
    d: Tensor
    bits: Tensor

    @classmethod
    def draw(cls, size: int, random: np.random.Generator, *, barely: bool = False) -> Self:
        """For activations of zero, so that D is still the paper's mu.

        With `barely`, the descent stops once every bit is right, so the keys forgive least.
        """
        bits, mu = normal(random, BITS) > 0, normal(random, size)
        a = normal(random, BITS, size) / size**0.5
        # Gradient descent on the cross-entropy moves A only along mu, so the logits can stand in.
        start = logits = a @ mu
        for _ in range(_STEPS):
            if barely and torch.equal(logits > 0, bits):
                break
            logits = logits - _RATE * (logits.sigmoid() - bits.float())
        return cls((a + torch.outer(logits - start, mu) / mu.dot(mu)).half(), mu, bits)

    @property
    def margin(self) -> float:
        """How far a typical bit of fresh keys is from flipping."""
        return (self.a.float() @ self.d).abs().mean().item()

    def tied_to(self, activations: Tensor) -> Self:
        return self._replace(d=self.d - activations)

    def bit_error_rate(self, activations: Tensor) -> float:
        read = (self.a.float() @ (self.d + activations)).sigmoid() >= 0.5
        return (read != self.bits).float().mean().item()
