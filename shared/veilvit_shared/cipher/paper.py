"""The `paper` scheme: the image encryption of

    Kouki Horio, Kiyoshi Nishikawa and Hitoshi Kiya, "A method for enhancing privacy-preserving
    Vision Transformer using restricted random permutation matrices", section 3.3.

An image is cut into N blocks of L values. The blocks are scrambled, and the values in every block
are shuffled, both under the image key k_I. The paper's matrices are kept here as orders: position
i of the result comes from position order[i]. Only the owner makes keys (section 3.4) and encrypts
the model (section 3.2), so those steps are in `veilvit_owner.method`.
"""

import math
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import model_validator

from veilvit_shared.cipher.base import Choices, Cipher
from veilvit_shared.cipher.tiling import Pixels, Tiling
from veilvit_shared.protocol.backbones import Geometry


def scramble_blocks(blocks: Pixels, order: ArrayLike) -> Pixels:
    """Step A, equations 6 to 8, for (images, N, ...)."""
    return blocks.take(np.asarray(order), axis=1)


def shuffle_pixels(blocks: Pixels, order: ArrayLike) -> Pixels:
    """Step B, equations 9 and 10: flatten each block, and reorder it. Gives (images, N, L)."""
    flat = blocks.reshape(*blocks.shape[:2], math.prod(blocks.shape[2:]))
    return flat.take(np.asarray(order), axis=2)


class Paper(Cipher):
    one_order = True  # every image is scrambled in the same way
    has_gaps = False  # every pixel is sent
    warning = (
        "With --scheme paper, a server that tries can recover the key and rebuild every photo "
        "whole."
    )

    @classmethod
    def tiling_for(cls, geometry: Geometry, photo_side: float = math.inf) -> Tiling:
        """The blocks cover the whole image, whatever the photos. For a ViT, each is one patch."""
        size, tile, patch = geometry.image_size, geometry.tile, geometry.inner_patch
        return Tiling(scheme="paper", image_size=size, tile=tile, cell=tile, patch=patch)

    def unkeyed_tiles(self, images: Pixels) -> tuple[Pixels, Choices]:
        """Cut and scramble, which is all of `encrypt` but the pixel shuffling."""
        blocks = scramble_blocks(self.tiling.cut(images), self.key.blocks)
        places = np.broadcast_to(self.key.blocks, blocks.shape[:2])
        return blocks, Choices(places, turns=np.zeros_like(places))

    def encrypt(self, images: Pixels) -> Pixels:
        scrambled, _ = self.unkeyed_tiles(images)
        return shuffle_pixels(scrambled, self.value_order)

    def decrypt(self, sent: Pixels) -> Pixels:
        scrambled = shuffle_pixels(sent, np.argsort(self.value_order))
        return self.tiling.paste(scramble_blocks(scrambled, np.argsort(self.key.blocks)))

    @model_validator(mode="after")
    def _has_none_of_mosaics_settings(self) -> Self:
        tiling = self.tiling
        if tiling.cell != tiling.tile or tiling.turned or any(tiling.tint) or tiling.grain:
            raise ValueError("paper has no gaps, turns, tint or grain")
        return self
