"""The `mosaic` scheme, which is veilvit's own and the default. See docs/privacy.md.

A server can recover any permutation that all images share. So before the paper's pixel shuffling,
mosaic leaves gaps between the tiles, veils them with tint and grain, and gives each image an order
of its own. That order, and which way up each tile was, are stored nowhere.
"""

import hashlib
import hmac
import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from veilvit_shared.cipher.base import Choices, Cipher
from veilvit_shared.cipher.paper import shuffle_pixels
from veilvit_shared.cipher.tiling import TURNS, Pixels, Tiling, turn
from veilvit_shared.protocol.backbones import Geometry

# Turns a random byte into a normal deviate.
_NORMAL = np.array([NormalDist().inv_cdf((byte + 0.5) / 256) for byte in range(256)])
# Brightness, red against green, and yellow against blue, each of unit length.
_COLOUR_AXES = np.array([[1, 1, 1], [1, -1, 0], [1, 1, -2]]) / np.sqrt([[3], [2], [6]])
_SMOOTH = 0.29


class Mosaic(Cipher):
    one_order, has_gaps = False, True

    @classmethod
    def tiling_for(cls, geometry: Geometry, photo_side: float = math.inf) -> Tiling:
        image_size, most = geometry.image_size, geometry.grid
        usual = round(most * 6 / 7)
        # Photos are cropped to whole pixels a cell, which must not cost a tiny one much.
        grids = (usual + change for change in (0, 1, -1, 2, -2) if usual + change <= most)
        grid = next((g for g in grids if photo_side % g <= photo_side / 10), usual)
        # The more a photo is enlarged, the smoother it is across a gap of the same width.
        enlargement = min(max(math.log(image_size / min(photo_side, image_size), 7), 0), 1)
        cell = round(geometry.tile * (22 + 10 * enlargement) / 16)
        return Tiling(
            scheme="mosaic",
            image_size=grid * cell,
            tile=geometry.tile,
            cell=cell,
            patch=geometry.inner_patch,
            turned=True,
            standard_turns=True,
            tint=(0.33, round(1 + 0.3 * enlargement, 2)),
            detailed=0.52,
            grain=4,
        )

    @classmethod
    def crop_multiple(cls, tiling: Tiling) -> int:
        """Otherwise resizing would leave each tile a ripple that says where it belongs."""
        return tiling.grid

    def seed(self, image: Pixels) -> bytes:
        """All of an image's random choices follow from this, so it is sent the same every time."""
        return hmac.digest(bytes.fromhex(self.key.secret), image.tobytes(), "sha256")

    def unkeyed_tiles(self, images: Pixels, seed: bytes | None = None) -> tuple[Pixels, Choices]:
        """With the `seed` of an earlier shot, their tints can't be averaged away."""
        tiles, seeds = self.tiling.cut(images), [seed or self.seed(image) for image in images]
        ranks, poses, tints, grain = np.split(self._random_bytes(seeds), [8, 9, 12], axis=2)
        places = np.ascontiguousarray(ranks).view("<u8")[..., 0].argsort(axis=1, kind="stable")
        turns = poses[..., 0].astype(np.intp) % (TURNS if self.tiling.turned else 1)
        tiles = _veil(tiles, self.tiling, tints, grain)[np.arange(len(images))[:, None], places]
        if self.tiling.turned and self.tiling.standard_turns:
            turns = _standard_turns(tiles, turns)
        return turn(tiles, turns), Choices(places, turns)

    def encrypt(self, images: Pixels, seed: bytes | None = None) -> Pixels:
        return shuffle_pixels(self.unkeyed_tiles(images, seed)[0], self.value_order)

    def decrypt(self, sent: Pixels) -> Pixels:
        """The tiles stay loose, turned and veiled."""
        return self.tiling.paste(shuffle_pixels(sent, np.argsort(self.value_order)))

    def _random_bytes(self, seeds: list[bytes]) -> Pixels:
        """(images, tiles, bytes), from hashes: unlike a library's generator, they never change."""
        shape = (self.tiling.tiles, 12 + self.tiling.tile**2)
        stream = b"".join(hashlib.shake_256(seed).digest(shape[0] * shape[1]) for seed in seeds)
        return np.frombuffer(stream, np.uint8).reshape(-1, *shape)


def _standard_turns(tiles: Pixels, random: NDArray[np.intp]) -> NDArray[np.intp]:
    """Those after which every tile grows brighter to the right, and less so downwards.

    A server could do the same to tiles that were turned at random, so this hides as much, and
    the network has one pose to learn in place of eight. The `random` turns settle ties.
    """
    grey, ramp = tiles.sum(axis=2, dtype=np.int32), np.arange(1 - tiles.shape[3], tiles.shape[3], 2)
    down, across = grey.sum(axis=3) @ ramp, grey.sum(axis=2) @ ramp
    wrong_way = np.stack([-down, -across, abs(down) - abs(across)], axis=2)
    bits = np.array([1, 2, 4])
    return np.where(wrong_way == 0, random[..., None] & bits, (wrong_way > 0) * bits).sum(axis=2)


def _veil(tiles: Pixels, tiling: Tiling, tint_bytes: Pixels, grain_bytes: Pixels) -> Pixels:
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
    multiple = np.interp(_detail(tiles), (_SMOOTH, tiling.detailed), tiling.tint[::-1])[:, None]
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
