"""The square's 8 turns and flips as tables, numbered as in the cipher."""

import numpy as np
from numpy.typing import NDArray

from veilvit_shared.cipher.tiling import TURNS, turn

Indices = NDArray[np.intp]


def turned_positions(side: int) -> Indices:
    """(8, side²): under each turn, where each position of a square takes its value from."""
    squares = np.tile(np.arange(side * side).reshape(side, side), (TURNS, 1, 1, 1))
    return turn(squares, np.arange(TURNS)).reshape(TURNS, -1)


def turned_values(side: int) -> Indices:
    """As `turned_positions`, for a tile's three channels: (8, 3 × side²)."""
    return np.hstack([turned_positions(side) + channel * side * side for channel in range(3)])


def _composition() -> Indices:
    corners = turned_positions(2)
    numbers = {tuple(order): number for number, order in enumerate(corners)}
    return np.array([[numbers[tuple(first[then])] for then in corners] for first in corners])


THEN = _composition()  # THEN[a, b] is turn a followed by turn b
STEPS = np.array([(0, 1), (0, -1), (1, 0), (-1, 0)])  # right, left, down, up
FACING = np.array([0, 2, 4, 5])  # the turn that brings each of those sides to the right
MIRROR = 2  # the turn that swaps left and right
# Where each side goes under each turn: (8, 4).
SIDE_AFTER = np.array(
    [
        [(side ^ (number >> (1 - side // 2) & 1)) ^ (number >> 1 & 2) for side in range(4)]
        for number in range(TURNS)
    ]
)
