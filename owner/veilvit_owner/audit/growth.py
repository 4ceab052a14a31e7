"""Growing a jigsaw greedily from one piece. The terms are those of `jigsaw`."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from veilvit_owner.audit.symmetry import Indices

_SHARED_JOIN_BONUS = 12
_NEVER = -1e9


@njit(nogil=True, fastmath=True)
def grow(scores: NDArray[np.float32], shared: Indices, grid: int, first: int) -> Indices:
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
