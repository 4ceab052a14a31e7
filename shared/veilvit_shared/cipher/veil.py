"""mosaic's tint and grain, which blur what one tile says about its neighbours."""

from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from veilvit_shared.cipher.tiling import Pixels, Tiling

# Turns a random byte into a normal deviate.
_NORMAL = np.array([NormalDist().inv_cdf((byte + 0.5) / 256) for byte in range(256)])
# Brightness, red against green, and yellow against blue, each of unit length.
_COLOUR_AXES = np.array([[1, 1, 1], [1, -1, 0], [1, 1, -2]]) / np.sqrt([[3], [2], [6]])
_SMOOTH, _DETAILED = 0.29, 0.38


def veil(tiles: Pixels, tiling: Tiling, tint_bytes: Pixels, grain_bytes: Pixels) -> Pixels:
    """Tint and grain (images, tiles, 3, tile, tile), given in reading order.

    The grain covers the faint lattice that JPEG leaves, whose phase would betray a tile's place.
    """
    tints = (tint_deviations(tiles, tiling)[:, None] * _NORMAL[tint_bytes]) @ _COLOUR_AXES
    veiled = tiles + tints.round().astype(np.int16)[..., None, None]
    grain = (tiling.grain * _NORMAL).round().astype(np.int16).take(grain_bytes)
    veiled += grain.reshape(*tiles.shape[:2], 1, tiling.tile, tiling.tile)
    return veiled.clip(0, 255).astype(np.uint8)


def tint_deviations(tiles: Pixels, tiling: Tiling) -> NDArray[np.float64]:
    """For each image and colour axis, the least tint that keeps neighbours from looking alike.

    Afterwards the typical step between neighbours is a set multiple of the spread of the
    image's tiles. A busy photo has such steps already, and gets no tint.
    """
    colours = (tiles.sum(axis=(3, 4), dtype=np.uint32) / tiling.tile**2) @ _COLOUR_AXES.T
    on_grid = colours.reshape(len(tiles), tiling.grid, tiling.grid, 3)
    steps = np.concatenate([np.diff(on_grid, axis=1), np.diff(on_grid, axis=2).swapaxes(1, 2)], 1)
    typical_step = np.median(abs(steps), axis=(1, 2))
    multiple = np.interp(_detail(tiles), (_SMOOTH, _DETAILED), tiling.tint[::-1])[:, None]
    return np.sqrt(np.maximum(0, (multiple * colours.std(axis=1)) ** 2 - typical_step**2))


def _detail(tiles: Pixels) -> NDArray[np.float64]:
    """Change over a short way against change over four times that: 0.25 if smooth, 1 for noise.

    In a smooth photo a tile's slopes run on across the gap, so its colour must say less.
    """
    if tiles.shape[-1] < 4:  # too small to tell
        return np.zeros(len(tiles))
    grey = tiles.sum(axis=2, dtype=np.int16)
    pairs = grey[..., :-1:2, :] + grey[..., 1::2, :]
    binned = pairs[..., :-1:2] + pairs[..., 1::2]  # evens out sensor noise
    lines = np.concatenate([binned, binned.swapaxes(2, 3)], axis=1)
    far = min(4, lines.shape[-1] - 1)
    short, long = (abs(lines[..., n:] - lines[..., :-n]).mean(axis=(1, 2, 3)) for n in (1, far))
    return short / (long * 4 / far + 1e-9)
