"""Attack 4's second half: a global jigsaw solver.

A *piece* is a tile under one turn, numbered tile × turns + turn. `scores[side, p, q]` is the log
odds that piece q lay on that side of piece p. A layout holds a piece for each cell.
"""

from typing import NamedTuple

import numpy as np

from veilvit_owner.audit.annealing import Scores, anneal, total_score
from veilvit_owner.audit.growth import grow
from veilvit_owner.audit.symmetry import SIDE_AFTER, STEPS, THEN, Indices

_POPULATION = 30
_TEMPERATURE = 1.3


class Effort(NamedTuple):
    children: int
    moves: int


def solve(scores: Scores, grid: int, effort: Effort) -> tuple[Indices, Indices]:
    """The tile in each cell, and its turn."""
    no_prior = np.zeros((grid * grid, scores.shape[1]), np.float32)
    return settle(scores, no_prior, _evolve(scores, grid, effort.children), effort.moves)


def settle(scores: Scores, prior: Scores, layout: Indices, moves: int) -> tuple[Indices, Indices]:
    """Improve a layout, where `prior[cell, piece]` adds to the scores.

    The likeliest single layout is not the one that gets most pairs right. So wander among the
    likely layouts, count how often each pair of tiles touches, and lay out the frequent pairs.
    """
    cells = len(layout)
    turns, beside = scores.shape[1] // cells, _cells_beside(round(cells**0.5))
    layout = layout.copy()
    touching = anneal(scores, prior, beside, layout, _TEMPERATURE, 0.75 * _TEMPERATURE, moves)
    turn_of = np.empty(cells, np.intp)
    turn_of[layout // turns] = layout % turns
    tiles, flat = layout // turns, np.zeros((cells, cells), np.float32)
    anneal(np.stack([touching] * 4), flat, beside, tiles, 0.12, 0.02, moves // 2)
    return tiles, turn_of[tiles]


def _evolve(scores: Scores, grid: int, children: int) -> Indices:
    """A genetic search: each child is grown greedily, keeping the joins its parents share."""
    random, beside = np.random.default_rng(0), _cells_beside(grid)
    pieces = scores.shape[1]
    population: list[tuple[float, Indices, Indices]] = []
    for child in range(children):
        shared = np.full((4, pieces), -1)
        if child >= _POPULATION:
            mother, father = (population[i][2] for i in random.permutation(len(population))[:2])
            shared = np.where((mother == father) & (random.random(mother.shape) < 0.95), mother, -1)
        layout = grow(scores, shared, grid, int(random.integers(pieces)))
        score = total_score(scores, beside, layout)
        if child < 2 or all(abs(score - other[0]) > 1e-3 for other in population):
            population.append((score, layout, _joins(layout, beside, pieces)))
            population = sorted(population, key=lambda member: -member[0])[:_POPULATION]
    return population[0][1]


def _joins(layout: Indices, beside: Indices, pieces: int) -> Indices:
    """The piece on each side of each piece, under every turn of the whole layout."""
    turns = pieces // len(layout)
    tiles, own_turns = np.divmod(layout, turns)
    turned = tiles * turns + THEN[own_turns, :turns].T  # (turns, cells)
    joins = np.full((4, pieces), -1)
    joins[SIDE_AFTER[:turns, None], turned[..., None]] = np.where(beside < 0, -1, turned[:, beside])
    return joins


def _cells_beside(grid: int) -> Indices:
    """(cells, 4 sides), with -1 beyond the border."""
    places = np.indices((grid, grid)).reshape(2, -1).T[:, None] + STEPS
    inside = ((places >= 0) & (places < grid)).all(axis=2)
    return np.where(inside, places[..., 0] * grid + places[..., 1], -1)
