"""Attack 2: values that were close in the photo are alike, however they were shuffled."""

import itertools

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from veilvit_owner.audit.jigsaw import Effort, solve
from veilvit_owner.audit.symmetry import FACING, MIRROR, THEN, Indices, turned_values
from veilvit_shared.cipher.tiling import Pixels

Floats = NDArray[np.float64]
_MOST_TILES = 60_000
_REFINEMENTS = 8


def recover_pixel_key(sent: Pixels) -> Indices:
    """Where each sent value lay in its tile, up to a turn and the order of the colours."""
    rows = sent.reshape(-1, sent.shape[-1])[:_MOST_TILES]
    side = round((rows.shape[1] / 3) ** 0.5)
    distances = _squared_distances(torch.tensor(rows.T, dtype=torch.float32)) / len(rows)
    # The logarithm lets near neighbours count, where plain covariance sees only broad slopes.
    likeness = -np.log(distances + 0.05 * np.median(np.sort(distances)[:, 4]) + 1e-3)
    np.fill_diagonal(likeness, np.sort(likeness)[:, -2])
    best_misfit, best = np.inf, np.arange(rows.shape[1])
    for start in _starts(distances, side):
        misfit, places = _refine(likeness, start, side)
        if misfit < best_misfit:
            best_misfit, best = misfit, places
    # Most photos have more red than green, and more green than blue.
    channels, within = np.divmod(best, side * side)
    ranks = np.argsort(np.argsort(-np.bincount(channels, rows.mean(axis=0))))
    return ranks[channels] * side * side + within


def recover_block_layout(tiles: Pixels, grid: int) -> Indices:
    """Which sent block lies in each cell, where all (images, blocks, values) share one order."""
    side = round((tiles.shape[-1] / 3) ** 0.5)
    edges = turned_values(side).reshape(-1, 3, side, side)[..., -1].reshape(-1, 3 * side)
    scores = []
    for facing in FACING:
        near, far = (
            torch.tensor(tiles[..., edges[turn]], dtype=torch.float32).transpose(0, 1).flatten(1)
            for turn in (facing, THEN[facing, MIRROR])
        )
        misfit = np.log(torch.cdist(near, far).numpy() + 1)
        typical = np.median(misfit, axis=0) + np.median(misfit, axis=1, keepdims=True)
        scores.append(10 * (typical / 2 - misfit))
    return solve(np.array(scores, np.float32), grid, Effort(children=300, moves=300_000))[0]


def _squared_distances(rows: torch.Tensor) -> Floats:
    rows = rows - rows.mean(dim=0)  # keeps the sums small enough for float32
    return torch.cdist(rows, rows).double().square().numpy()


def _starts(distances: Floats, side: int) -> list[Indices]:
    """The strongest patterns in a tile are its colour and its slopes. Read places off those."""
    centred = distances - distances.mean(0) - distances.mean(1, keepdims=True) + distances.mean()
    patterns = np.linalg.eigh(centred)[1][:, :12].T
    # A colour pattern takes one value in each channel, so its sorted thirds are flat.
    is_colour = np.sort(patterns).reshape(len(patterns), 3, -1).var(axis=2).mean(axis=1)
    is_colour = is_colour < 0.04 * patterns.var(axis=1)
    colours = patterns[is_colour][:2].T
    centres = colours[:1]
    for _ in range(2):
        nearest = np.square(colours[:, None] - centres).sum(axis=2).min(axis=1)
        centres = np.vstack([centres, colours[nearest.argmax()]])
    colour_cost = np.square(colours[:, None] - centres).sum(axis=2).repeat(side * side, axis=1)
    line = np.cos(np.pi * (np.arange(side) + 0.5) / side)
    square = np.tile((line[:, None] + 1j * line).ravel(), 3)
    square *= np.sqrt(2) / np.linalg.norm(square)
    starts = []
    for first, second in itertools.combinations(patterns[~is_colour][:3], 2):
        points = first + 1j * second
        points *= np.exp(-0.25j * np.angle(-np.sum(points**4)))  # corners onto the diagonals
        cost = np.abs(points[:, None] - square) ** 2 + colour_cost
        starts.append(linear_sum_assignment(cost)[1])
    return starts


def _refine(likeness: Floats, places: Indices, side: int) -> tuple[float, Indices]:
    """Reassign values until their likeness depends only on their channels and their offset."""
    channel, row, column = np.unravel_index(np.arange(3 * side * side), (3, side, side))
    offsets = abs(row[:, None] - row) * side + abs(column[:, None] - column)
    kinds = (channel[:, None] * 3 + channel) * side * side + offsets
    best_misfit, best = np.inf, places
    for _ in range(_REFINEMENTS):
        found = kinds[np.ix_(places, places)].ravel()
        expected = (np.bincount(found, likeness.ravel()) / np.bincount(found))[kinds][places]
        misfit = float(np.square(likeness - expected[:, places]).mean())
        if misfit >= best_misfit:
            break
        best_misfit, best = misfit, places
        places = linear_sum_assignment(likeness @ expected, maximize=True)[1]
    return best_misfit, best
