"""Answering clear cases from a share of their tiles, as the model saw them in training."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from veilvit_shared.closed_form import calibrating_scale
from veilvit_shared.examples import Indices
from veilvit_shared.messages import Glance, NetworkSpec, ServedPrecision
from veilvit_shared.network import Logits

# Fewer validation images can't show how the glance does, least of all on a rare class.
_LEAST_IMAGES, _LEAST_A_CLASS = 100, 10
_LEAST_ODDS = 50  # that all the tiles would give the same class


def can_be_judged(labels: NDArray[np.int64], spec: NetworkSpec) -> bool:
    rarest = np.bincount(labels, minlength=spec.classes).min()
    return len(labels) >= _LEAST_IMAGES and rarest >= _LEAST_A_CLASS


def places_to_see(tiles: NDArray[np.uint8], count: int) -> Indices:
    """An even sample from each image's darkest tile to its brightest, which no key changes."""
    by_brightness = tiles.sum(axis=2, dtype=np.uint32).argsort(axis=1, kind="stable")
    return by_brightness[:, (2 * np.arange(count) + 1) * tiles.shape[1] // (2 * count)]


def leads(logits: Logits) -> Logits:
    """How far each top class is ahead of the second."""
    second, first = np.partition(logits, -2, axis=1)[:, -2:].T
    return first - second


def fit_glance(
    tiles: int, precision: ServedPrecision, glanced: Logits, wanted: NDArray[np.intp]
) -> Glance:
    """Ask for long odds, and for more of a lead than any glance had that missed `wanted`.

    The misses alone would be too few to go by.
    """
    lead, scale = leads(glanced), calibrating_scale(torch.tensor(glanced), torch.tensor(wanted))
    least = lead[glanced.argmax(axis=1) != wanted].max(initial=math.log(_LEAST_ODDS) / scale)
    return Glance(
        tiles=tiles, precision=precision, least_lead=least, answered=np.mean(lead > least)
    )
