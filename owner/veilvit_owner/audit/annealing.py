"""Improving a whole jigsaw by swapping and turning tiles. The terms are those of `jigsaw`."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from veilvit_owner.audit.symmetry import Indices

Scores = NDArray[np.float32]
_MOVES_A_SAMPLE = 500


@njit(nogil=True)
def total_score(scores: Scores, beside: Indices, layout: Indices) -> float:
    total = 0.0
    for cell in range(len(layout)):
        for side in (0, 2):
            if beside[cell, side] >= 0:
                total += scores[side, layout[cell], layout[beside[cell, side]]]
    return total


@njit(nogil=True, fastmath=True)
def anneal(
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
            if gain < -12 * temperature or gain < temperature * np.log(
                ((bits & 0xFFFF) + 1) / 65536
            ):
                layout[a], layout[b] = old_a, old_b
        for cell in range(cells):
            for side in range(4):
                if beside[cell, side] >= 0:
                    touching[layout[cell] // turns, layout[beside[cell, side]] // turns] += (
                        1 / samples
                    )
    return touching
