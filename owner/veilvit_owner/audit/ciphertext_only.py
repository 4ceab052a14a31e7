"""Attack 2: values that were close in the photo are alike, however they were shuffled."""

import itertools

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import laplacian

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
    sent_values = torch.tensor(rows.T, dtype=torch.float32)
    # Standard turns give the average tile a slope, which would blur the patterns of colour.
    distances = _squared_distances(sent_values - sent_values.mean(dim=1, keepdim=True)) / len(rows)
    if (pixels := _grey_pixels(distances)) is not None:
        places = _places(distances[np.ix_(pixels[:, 0], pixels[:, 0])], side)
        values = np.empty(rows.shape[1], np.intp)
        values[pixels] = places[:, None] + side * side * np.arange(3)
        return values
    # Most photos have more red than green, and more green than blue.
    channels, within = np.divmod(_places(distances, side), side * side)
    ranks = np.argsort(np.argsort(-np.bincount(channels, rows.mean(axis=0))))
    return ranks[channels] * side * side + within


def _grey_pixels(distances: Floats) -> Indices | None:
    """In grey photos the values come in threes that are all but equal: (pixels, 3)."""
    nearest = np.sort(np.argsort(distances, axis=1)[:, :3], axis=1)
    pixels = np.unique(nearest, axis=0)
    return pixels if pixels.size == len(distances) == len(np.unique(pixels)) else None


def _places(distances: Floats, side: int) -> Indices:
    """For the values of one channel or of three."""
    # The logarithm lets near neighbours count, where plain covariance sees only broad slopes.
    likeness = -np.log(distances + 0.05 * np.median(np.sort(distances)[:, 4]) + 1e-3)
    np.fill_diagonal(likeness, np.sort(likeness)[:, -2])
    best_misfit, best = np.inf, np.arange(len(distances))
    for start in _starts(distances, side):
        misfit, places = _refine(likeness, start, side)
        if misfit < best_misfit:
            best_misfit, best = misfit, places
    return best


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
    strengths, vectors = np.linalg.eigh(-centred / 2)
    strengths, patterns = strengths[:-13:-1], vectors.T[:-13:-1]
    channels, grey = len(distances) // side**2, (np.zeros(len(patterns), bool), np.zeros(1))
    is_colour, colour_cost = _colours(patterns, side) if channels > 1 else grey
    line = np.cos(np.pi * (np.arange(side) + 0.5) / side)
    square = np.tile((line[:, None] + 1j * line).ravel(), channels)
    square *= np.sqrt(2) / np.linalg.norm(square)
    by_colour = np.square(patterns[is_colour, :, None] - patterns[is_colour, None]).T
    slopes = _graph_slopes(distances - by_colour @ strengths[is_colour], 5 * channels - 1)
    starts = []
    for first, second in [*itertools.combinations(patterns[~is_colour][:3], 2), slopes]:
        points = first + 1j * second
        points *= np.exp(-0.25j * np.angle(-np.sum(points**4)))  # corners onto the diagonals
        cost = np.abs(points[:, None] - square) ** 2 + colour_cost
        starts.append(linear_sum_assignment(cost)[1])
    return starts


def _graph_slopes(distances: Floats, neighbours: int) -> tuple[Floats, Floats]:
    """Two slopes from nearest neighbours alone, for standard turns hide one from covariance."""
    near = (distances <= np.sort(distances)[:, [neighbours]]).astype(float)
    smoothest = np.linalg.eigh(laplacian(near + near.T))[1]
    return smoothest[:, 1], smoothest[:, 2]


def _colours(patterns: Floats, side: int) -> tuple[NDArray[np.bool_], Floats]:
    """Which patterns are of colour, and how ill each value suits each place's channel."""
    # A colour pattern takes one value in each channel, so its sorted thirds are flat.
    spreads = np.sort(patterns).reshape(len(patterns), 3, -1).var(axis=2).mean(axis=1)
    is_colour = spreads < 0.04 * patterns.var(axis=1)
    colours = patterns[is_colour][:2].T
    centres = colours[:1]
    for _ in range(2):
        nearest = np.square(colours[:, None] - centres).sum(axis=2).min(axis=1)
        centres = np.vstack([centres, colours[nearest.argmax()]])
    return is_colour, np.square(colours[:, None] - centres).sum(axis=2).repeat(side * side, axis=1)


def _refine(likeness: Floats, places: Indices, side: int) -> tuple[float, Indices]:
    """Reassign values until their likeness depends only on their channels and their offset."""
    channel, row, column = np.unravel_index(np.arange(len(places)), (3, side, side))
    down, across = row[:, None] - row, column[:, None] - column
    offsets = (abs(down) * side + abs(across)) * 2 + (down * across > 0)  # diagonals may differ
    kinds = (channel[:, None] * 3 + channel) * 2 * side * side + offsets
    best_misfit, best = np.inf, places
    for _ in range(_REFINEMENTS):
        found = kinds[np.ix_(places, places)].ravel()
        expected = (np.bincount(found, likeness.ravel()) / np.bincount(found).clip(1))[kinds][
            places
        ]
        misfit = float(np.square(likeness - expected[:, places]).mean())
        if misfit >= best_misfit:
            break
        best_misfit, best = misfit, places
        places = linear_sum_assignment(likeness @ expected, maximize=True)[1]
    return best_misfit, best
