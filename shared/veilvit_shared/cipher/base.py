"""Image encryption for both schemes, in numpy alone."""

import hashlib
import hmac
from typing import NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from veilvit_shared.cipher.image_key import ImageKey
from veilvit_shared.cipher.tiling import Pixels, Tiling
from veilvit_shared.cipher.veil import veil
from veilvit_shared.errors import InputError
from veilvit_shared.protocol.messages import Message

TURNS = 8

Value = TypeVar("Value", bound=np.generic)


class Choices(NamedTuple):
    """What was done to each sent tile, shaped (images, tiles)."""

    places: NDArray[np.intp]  # where in the photo it was cut, in reading order
    turns: NDArray[np.intp]


def turn(tiles: NDArray[Value], turns: NDArray[np.intp]) -> NDArray[Value]:
    """Give each (..., 3, tile, tile) one of the square's 8 symmetries.

    Bit 0 of its number flips the rows, bit 1 then the columns, and bit 2 then transposes.
    """
    turned = np.empty_like(tiles)
    for number in range(TURNS):
        chosen = turns == number
        group = tiles[chosen][..., :: -1 if number & 1 else 1, :: -1 if number & 2 else 1]
        turned[chosen] = group.swapaxes(-1, -2) if number & 4 else group
    return turned


class Cipher(Message):
    tiling: Tiling
    key: ImageKey

    @model_validator(mode="after")
    def _key_fits_tiling(self) -> Self:
        blocks = self.tiling.tiles if self.tiling.scheme == "paper" else 0
        if (len(self.key.blocks), len(self.key.values)) != (blocks, self.tiling.patch_values):
            raise ValueError("the key does not fit the tiling")
        return self

    @property
    def value_order(self) -> NDArray[np.intp]:
        """The pixel key over a whole tile."""
        return self.tiling.in_every_patch(self.key.values)

    def encrypt(self, images: Pixels) -> Pixels:
        """(images, rows, columns, 3) to what is sent: (images, tiles, values)."""
        tiles, _ = self.unkeyed_tiles(images)
        return tiles.reshape(*tiles.shape[:2], self.tiling.values).take(self.value_order, axis=2)

    def unkeyed_tiles(self, images: Pixels) -> tuple[Pixels, Choices]:
        """All of `encrypt` but the pixel key: (images, tiles, 3, tile, tile)."""
        size = self.tiling.image_size
        if images.dtype != np.uint8 or images.shape[1:] != (size, size, 3):
            raise InputError(
                f"Images must be uint8 of shape (n, {size}, {size}, 3), "
                f"not {images.dtype} of shape {images.shape}.",
                "`read_for` brings a photo to that form.",
            )
        tiles = self.tiling.cut(images)
        shape = tiles.shape[:2]
        choices = Choices(np.broadcast_to(self.key.blocks or 0, shape), np.zeros(shape, np.intp))
        if self.tiling.scheme == "mosaic":
            order, turns, tints, grain = np.split(self._random_bytes(images), [8, 9, 12], axis=2)
            ranks = np.ascontiguousarray(order).view("<u8")[..., 0]
            turns = turns[..., 0] % (TURNS if self.tiling.turned else 1)
            choices = Choices(ranks.argsort(axis=1, kind="stable"), turns.astype(np.intp))
            tiles = veil(tiles, self.tiling, tints, grain)
        tiles = tiles[np.arange(len(images))[:, None], choices.places]
        return turn(tiles, choices.turns) if self.tiling.turned else tiles, choices

    def decrypt(self, sent: Pixels) -> Pixels:
        """The photos behind `paper` tiles."""
        if self.tiling.scheme != "paper":
            raise InputError(
                "mosaic tiles can't be decrypted: their order is stored nowhere.",
                "Keep the original photos.",
            )
        ordered = sent.take(np.argsort(self.key.blocks), axis=1)
        return self.tiling.paste(ordered.take(np.argsort(self.value_order), axis=2))

    def _random_bytes(self, images: Pixels) -> Pixels:
        """(images, tiles, bytes), from hashes: unlike a library's generator, they never change."""
        shape = (self.tiling.tiles, 12 + self.tiling.tile**2)
        secret = bytes.fromhex(self.key.secret)
        seeds = (hmac.digest(secret, image.tobytes(), "sha256") for image in images)
        stream = b"".join(hashlib.shake_256(seed).digest(shape[0] * shape[1]) for seed in seeds)
        return np.frombuffer(stream, np.uint8).reshape(-1, *shape)
