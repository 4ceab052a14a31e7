"""Small fits that need no training loop: a linear classifier, and the scale of its scores."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_RIDGE = 0.3


class Ridge(NamedTuple):
    weight: Tensor  # (classes, width)
    bias: Tensor
    left_out: Tensor  # each example's scores, as if it had been left out of the fit


def ridge(features: Tensor, labels: Tensor, classes: int) -> Ridge:
    features = features.double()
    mean, spread = features.mean(dim=0), features.std(dim=0, correction=0)
    spread = (spread + 0.1 * spread.mean() + 1e-9) * features.shape[1] ** 0.5
    standard = (features - mean) / spread
    kernel = standard @ standard.T + 1  # the constant is the intercept
    inverse = torch.linalg.inv(kernel + _RIDGE * torch.eye(len(kernel), device=kernel.device))
    wanted = functional.one_hot(labels, classes).double()
    duals = inverse @ wanted
    weight = duals.T @ standard / spread
    left_out = wanted - duals / inverse.diagonal()[:, None]
    return Ridge(weight.float(), (duals.sum(dim=0) - weight @ mean).float(), left_out.float())


def balanced(fit: Ridge, labels: Tensor) -> Ridge:
    """With biases that would favour no class, were all classes equally common."""
    weights = 1 / torch.bincount(labels)[labels]
    leaning = weights @ fit.left_out / weights.sum()
    return Ridge(fit.weight, fit.bias - leaning, fit.left_out - leaning)


def calibrating_scale(scores: Tensor, labels: Tensor) -> float:
    """The factor that best turns scores into logits: temperature scaling.

    As in Platt's method, the targets allow for one unseen mistake, so that a few right answers
    don't make the model certain.
    """
    doubt = 1 / (len(labels) + 2)
    scores, labels = scores.cpu(), labels.cpu()  # a GPU would be waited for once a factor
    factors = torch.logspace(-1.5, 2, 141).tolist()
    return min(
        factors,
        key=lambda f: float(functional.cross_entropy(scores * f, labels, label_smoothing=doubt)),
    )
