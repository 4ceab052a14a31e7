"""Balancing classes. It needs no torch, so the owner samples photos with it too."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def class_by_class(labels: ArrayLike) -> NDArray[np.intp]:
    """An order in which the classes take turns, so that any first part of it is balanced."""
    numbers = np.asarray(labels)
    grouped = numbers.argsort(kind="stable")
    ranks = np.arange(len(numbers)) - np.searchsorted(numbers[grouped], numbers[grouped])
    return grouped[ranks.argsort(kind="stable")]
