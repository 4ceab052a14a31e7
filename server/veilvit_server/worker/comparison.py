"""Whether a new version is clearly worse than the served one, on the same validation photos."""

import math

import numpy as np
from numpy.typing import NDArray

from veilvit_shared.nn.network import Features, TileNetwork
from veilvit_shared.protocol.messages import Comparison
from veilvit_shared.training.examples import Examples

_SIGNIFICANCE = 0.05
_LEAST_LOSS = 0.01

Right = NDArray[np.bool_]


def right_answers(network: TileNetwork, features: Features, validation: Examples) -> Right:
    """`features` are those of the first images."""
    return network.logits_from(features).argmax(axis=1) == validation.labels[: len(features)]


def compare(version: int, served: Right, new: Right) -> Comparison:
    """By McNemar's exact test, one-sided, on the photos that only one of them gets right."""
    lost, won = int(np.sum(served & ~new)), int(np.sum(new & ~served))
    by_chance = sum(math.comb(lost + won, n) for n in range(won + 1)) / 2 ** (lost + won)
    return Comparison(
        version=version,
        accuracy=served.mean(),
        new_accuracy=new.mean(),
        clearly_worse=by_chance < _SIGNIFICANCE and lost - won >= _LEAST_LOSS * len(new),
    )
