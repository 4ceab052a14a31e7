"""Comparing what an attack produced with the truth."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from veilvit_owner.audit.symmetry import Indices, turned_values

RECOGNISABLE = 0.5  # of neighbours restored; above it, outlines come back
FRAGMENTS = 0.2


class Layouts(NamedTuple):
    """Reconstructions, (images, cells): which sent tile lies in each cell, and how it is turned."""

    tiles: Indices
    turns: Indices


def neighbours_restored(layouts: Layouts, true_places: Indices, grid: int) -> NDArray[np.float64]:
    """For each image, the share of its reconstruction's adjacent pairs that are truly adjacent."""
    places = np.take_along_axis(true_places, layouts.tiles, axis=1).reshape(-1, grid, grid)
    rows, columns = np.divmod(places, grid)
    restored = sum(
        (abs(np.diff(rows, axis=axis)) + abs(np.diff(columns, axis=axis)) == 1).sum(axis=(1, 2))
        for axis in (1, 2)
    )
    return np.asarray(restored / (2 * grid * (grid - 1)))


def chance(grid: int) -> float:
    """What a random layout restores."""
    return 4 / (grid * (grid + 1))


def key_recovered(
    guess: Indices,
    truth: tuple[int, ...],
    *,
    any_turn: bool = False,
    any_colours: bool = False,
    grey: bool = False,
) -> float:
    """The share of a permutation that is right, allowing for changes that hide nothing.

    In `grey` photos a pixel's three values are equal, so any of them is right.
    """
    guesses = [guess]
    if any_turn:
        guesses = list(turned_values(round((len(truth) / 3) ** 0.5))[:, guess])
    if any_colours:
        channels = np.arange(len(truth)).reshape(3, -1)
        recolourings = [channels[list(order)].ravel() for order in itertools.permutations(range(3))]
        guesses = [recoloured[each] for recoloured in recolourings for each in guesses]
    distinct = len(truth) // 3 if grey else len(truth)
    return max(float(np.mean((each >= 0) & ((each - truth) % distinct == 0))) for each in guesses)
