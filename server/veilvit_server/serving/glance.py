"""Answering clear cases from a share of their tiles, or in a coarser precision."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from veilvit_shared.nn.network import Logits
from veilvit_shared.protocol.messages import NetworkSpec
from veilvit_shared.training.closed_form import calibrating_scale
from veilvit_shared.training.examples import Indices

# Fewer validation images can't show how the glance does, least of all on a rare class.
_LEAST_IMAGES, _LEAST_A_CLASS = 100, 10
_LEAST_ODDS = 50  # that all the tiles would give the same class


def can_be_judged(labels: NDArray[np.int64], spec: NetworkSpec) -> bool:
    rarest = np.bincount(labels, minlength=spec.classes).min()
    return len(labels) >= _LEAST_IMAGES and rarest >= _LEAST_A_CLASS


def places_to_see(tiles: NDArray[np.uint8], count: int) -> Indices:
    """An even sample from each image's darkest tile to its brightest.

    A new key can only swap tiles that tie in both their sum and their sum of squares.
    """
    values = tiles.astype(np.int64)
    by_brightness = np.lexsort((np.einsum("itv,itv->it", values, values), values.sum(axis=2)))
    return np.sort(by_brightness[:, (2 * np.arange(count) + 1) * tiles.shape[1] // (2 * count)])


def leads(logits: Logits) -> Logits:
    """How far each top class is ahead of the second."""
    second, first = np.partition(logits, -2, axis=1)[:, -2:].T
    return first - second


def lead_for_some_tiles(glanced: Logits, wanted: NDArray[np.intp]) -> float:
    """One that gives long odds, and that no glance passed which missed the `wanted` class.

    The misses alone would be too few to go by.
    """
    scale = calibrating_scale(torch.tensor(glanced), torch.tensor(wanted))
    missed = leads(glanced)[glanced.argmax(axis=1) != wanted]
    return float(missed.max(initial=math.log(_LEAST_ODDS) / scale))


def lead_for_rounding(rounded: Logits, exact: Logits) -> float:
    """The most that rounding moved one class against another."""
    return float(np.ptp(rounded - exact, axis=1).max())
