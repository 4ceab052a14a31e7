"""Telling a photo that is like the training photos from one that is none of their classes.

It goes by the Mahalanobis distance from the nearest class, in the model's own features, each
scaled to unit length.
"""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from veilvit_shared.nn.network import Features, Weights

_PREFIX = "familiarity."
_SHRINKAGE = 0.01  # of the mean variance, which is added to each
_FAMILIAR_SHARE = 0.995
_DEVIATIONS = 2.576  # within which that share of a normal distribution lies
_MARGIN = 1.05


class Familiarity(NamedTuple):
    whitening: NDArray[np.float32]  # (width, width), scaled so that a distance of 1 is the limit
    centres: NDArray[np.float32]  # (classes, width), whitened

    @classmethod
    def fit(cls, train: Features, labels: NDArray[np.int64], validation: Features) -> Self:
        """The limit comes from `validation`, since training photos lie closer than new ones."""
        units = functional.normalize(torch.tensor(train).double())
        numbers = torch.tensor(np.unique(labels, return_inverse=True)[1])
        sums = units.new_zeros(int(numbers.max()) + 1, units.shape[1]).index_add(0, numbers, units)
        centres = sums / numbers.bincount()[:, None]
        residuals = units - centres[numbers]
        variances, axes = torch.linalg.eigh(residuals.T @ residuals / len(units))
        whitening = axes / (variances.clamp(min=0) + _SHRINKAGE * variances.mean() + 1e-9).sqrt()
        unscaled = cls(whitening.float().numpy(), (centres @ whitening).float().numpy())
        limit = _limit(unscaled.distances(validation))
        return cls(unscaled.whitening / limit, unscaled.centres / limit)

    def distances(self, features: Features) -> NDArray[np.float32]:
        """Over 1 is unfamiliar."""
        lengths = np.linalg.norm(features, axis=1, keepdims=True).clip(min=1e-12)
        points = features / lengths @ self.whitening
        return np.array([np.linalg.norm(self.centres - point, axis=1).min() for point in points])

    def tensors(self) -> Weights:
        return {
            _PREFIX + name: torch.tensor(part).contiguous() for name, part in self._asdict().items()
        }

    @classmethod
    def from_tensors(cls, tensors: Weights) -> Self:
        return cls(*(tensors[_PREFIX + name].numpy() for name in cls._fields))


def _limit(distances: NDArray[np.float32]) -> float:
    """Few photos can't show how far the rarest lie, so they get a wide allowance."""
    logarithms, count = np.log(distances + 1e-6), len(distances)
    spread = max(float(logarithms.std()), 1 / count)
    expected = math.exp(logarithms.mean() + _DEVIATIONS * spread * (1 + 4 / count))
    return max(expected, _MARGIN * float(np.quantile(distances, _FAMILIAR_SHARE)))
