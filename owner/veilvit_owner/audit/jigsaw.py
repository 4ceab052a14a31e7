"""Attack 4's second half: a global jigsaw solver.

A *piece* is a tile under one turn, numbered tile × turns + turn. `scores[side, p, q]` is the log
odds that piece q lay on that side of piece p. A layout holds a piece for each cell.
"""

from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from veilvit_owner.audit.symmetry import SIDE_AFTER, STEPS, THEN, Indices

_POPULATION = 30
_TEMPERATURE = 1.3
_SHARED_JOIN_BONUS = 12
_NEVER = -1e9
Scores = NDArray[np.float32]
_MOVES_A_SAMPLE = 500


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
    touching = _anneal(scores, prior, beside, layout, _TEMPERATURE, 0.75 * _TEMPERATURE, moves)
    turn_of = np.empty(cells, np.intp)
    turn_of[layout // turns] = layout % turns
    tiles, flat = layout // turns, np.zeros((cells, cells), np.float32)
    _anneal(np.stack([touching] * 4), flat, beside, tiles, 0.12, 0.02, moves // 2)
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
        layout = _grow(scores, shared, grid, int(random.integers(pieces)))
        score = _total_score(scores, beside, layout)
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


@njit(nogil=True, fastmath=True)
def _grow(scores: NDArray[np.float32], shared: Indices, grid: int, first: int) -> Indices:
    """Always make the best-scoring placement next. The border falls wherever the growth ends."""
    cells, pieces, width = grid * grid, scores.shape[1], 2 * grid + 1
    turns, steps = pieces // cells, (1, -1, width, -width)
    board = np.full(width * width, -1)
    favourite = np.full(width * width, -1)  # each open spot's best piece; -1 once out of date
    merit = np.zeros(width * width, np.float32)
    open_spots, open_count = np.zeros(width * width, np.intp), 0
    penalty, sums = np.zeros(pieces, np.float32), np.zeros(pieces, np.float32)
    top = bottom = left = right = grid
    spot, piece = grid * width + grid, first
    for _ in range(cells):
        board[spot] = piece
        for turn in range(turns):
            penalty[piece // turns * turns + turn] = _NEVER
        top, bottom = min(top, spot // width), max(bottom, spot // width)
        left, right = min(left, spot % width), max(right, spot % width)
        for step in steps:
            favourite[spot + step] = -1
            if board[spot + step] == -1:
                board[spot + step] = -2
                open_spots[open_count] = spot + step
                open_count += 1
        best, kept = -np.inf, 0
        for index in range(open_count):
            candidate = open_spots[index]
            row, column = divmod(candidate, width)
            height = max(bottom, row) - min(top, row)
            if board[candidate] >= 0 or max(height, max(right, column) - min(left, column)) >= grid:
                continue
            open_spots[kept] = candidate
            kept += 1
            # A spot whose favourite is used can only get worse, so it can wait its turn.
            used = penalty[favourite[candidate]] < 0
            if favourite[candidate] < 0 or (used and merit[candidate] > best):
                for other in range(pieces):
                    sums[other] = penalty[other]
                for side in range(4):
                    placed = board[candidate - steps[side]]
                    if placed >= 0:
                        row_scores = scores[side, placed]
                        for other in range(pieces):
                            sums[other] += row_scores[other]
                        if shared[side, placed] >= 0:
                            sums[shared[side, placed]] += _SHARED_JOIN_BONUS
                favourite[candidate] = np.argmax(sums)
                merit[candidate] = sums[favourite[candidate]]
            if merit[candidate] > best:
                best, spot, piece = merit[candidate], candidate, favourite[candidate]
        open_count = kept
    layout = np.zeros(cells, np.intp)
    for cell in range(cells):
        layout[cell] = board[(top + cell // grid) * width + left + cell % grid]
    return layout


@njit(nogil=True)
def _total_score(scores: Scores, beside: Indices, layout: Indices) -> float:
    total = 0.0
    for cell in range(len(layout)):
        for side in (0, 2):
            if beside[cell, side] >= 0:
                total += scores[side, layout[cell], layout[beside[cell, side]]]
    return total


@njit(nogil=True, fastmath=True)
def _anneal(
    scores: Scores,
    prior: Scores,
    beside: Indices,
    layout: Indices,
    hot: float,
    cold: float,
    moves: int,
) -> Scores:
    """Change `layout` in place. Returns the share of the time that each pair of tiles touched."""
    cells = len(layout)
    turns = scores.shape[1] // cells
    touching = np.zeros((cells, cells), np.float32)
    samples = max(moves // _MOVES_A_SAMPLE, 1)
    state = np.uint64(1)

    def fit(cell: int, piece: int) -> float:
        total = prior[cell, piece]
        for side in range(4):
            if beside[cell, side] >= 0:
                total += scores[side ^ 1, layout[beside[cell, side]], piece]
        return total

    def lay_best_turn(cell: int, tile: int) -> float:
        best, chosen = -np.inf, 0
        for piece in range(tile * turns, (tile + 1) * turns):
            score = fit(cell, piece)
            if score > best:
                best, chosen = score, piece
        layout[cell] = chosen
        return best

    for sample in range(samples):
        temperature = hot * (cold / hot) ** (sample / samples)
        for _ in range(_MOVES_A_SAMPLE):
            # Knuth's 64-bit generator: one step gives all three draws, at a tenth of numpy's cost.
            state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            bits = int(np.int64(state >> np.uint64(16)))
            a, b = (bits >> 32) * cells >> 16, (bits >> 16 & 0xFFFF) * cells >> 16
            old_a, old_b = layout[a], layout[b]
            # One cell after the other, so that the sums hold when a and b touch.
            gain = -fit(a, old_a)
            gain += lay_best_turn(a, old_b // turns)
            gain -= fit(b, layout[b])
            gain += lay_best_turn(b, old_a // turns)
            luck = ((bits & 0xFFFF) + 1) / 65536
            if gain < -12 * temperature or gain < temperature * np.log(luck):
                layout[a], layout[b] = old_a, old_b
        for cell in range(cells):
            for side in range(4):
                if beside[cell, side] >= 0:
                    touching[layout[cell] // turns, layout[beside[cell, side]] // turns] += 1
    return touching / np.float32(samples)
