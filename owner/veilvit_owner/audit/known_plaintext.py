"""Attack 3: one photo and its encryption give the image key away."""

import itertools

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from veilvit_owner.audit.symmetry import Indices, turned_values
from veilvit_shared.cipher.tiling import Pixels, Tiling

Floats = NDArray[np.float32]


def recover_image_key(
    photo: Pixels, sent: Pixels, tiling: Tiling, rough_values: Indices
) -> tuple[Indices, Indices]:
    """Where each sent tile and each sent value lay. `rough_values` comes from attack 2."""
    turns = turned_values(tiling.tile)
    plain = tiling.cut(photo[None])[0].reshape(tiling.tiles, -1).astype(np.float32)
    poses = plain[:, turns if tiling.turned else turns[:1]]  # (tiles, turns, values)
    seen = sent.astype(np.float32)

    # Without turns or tints, a tile's sorted values say which tile it is.
    by_histogram = _match(np.sort(seen), np.sort(plain))
    channels = np.arange(tiling.values).reshape(3, -1)
    guesses = [_match(seen.T, plain[by_histogram].T)] + [
        channels[list(colours)].ravel()[turn[rough_values]]
        for colours in itertools.permutations(range(3))
        for turn in (turns[:1] if tiling.turned else turns)
    ]
    values = min(guesses, key=lambda guess: _match_tiles(seen, poses, guess)[2])
    for _ in range(3):
        blocks, matched, _ = _match_tiles(seen, poses, values)
        values = _match(seen.T, matched.T)
    return blocks, values


def _match_tiles(seen: Floats, poses: Floats, values: Indices) -> tuple[Indices, Floats, float]:
    """Each sent tile's source; that source, turned and tinted to fit; and the error left."""
    unshuffled = seen[:, np.argsort(values)]
    known = _untinted(poses)
    errors = _squared_errors(_untinted(unshuffled), known.reshape(-1, known.shape[-1]))
    errors = errors.reshape(len(seen), *poses.shape[:2])
    # Flat tiles differ only in colour, so let it break ties.
    colour = _squared_errors(
        seen.mean(axis=1, keepdims=True), poses[:, 0].mean(axis=1, keepdims=True)
    )
    tiles, blocks = linear_sum_assignment(errors.min(axis=2) + colour)
    matched = known[blocks, errors[tiles, blocks].argmin(axis=1)]
    fitted = matched + unshuffled - _untinted(unshuffled)
    return blocks, fitted, float(np.square(fitted - unshuffled).sum() + colour[tiles, blocks].sum())


def _untinted(tiles: Floats) -> Floats:
    channels = tiles.reshape(*tiles.shape[:-1], 3, -1)
    return (channels - channels.mean(axis=-1, keepdims=True)).reshape(tiles.shape)


def _match(rows: Floats, known: Floats) -> Indices:
    return linear_sum_assignment(_squared_errors(rows, known))[1]


def _squared_errors(rows: Floats, known: Floats) -> NDArray[np.float64]:
    left, right = rows.astype(np.float64), known.astype(np.float64)
    return np.square(left).sum(axis=1)[:, None] - 2 * left @ right.T + np.square(right).sum(axis=1)
