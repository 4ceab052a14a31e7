"""What the two schemes have in common. A cipher is a scheme under one image key."""

import math
from abc import abstractmethod
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from veilvit_shared.cipher.image_key import ImageKey
from veilvit_shared.cipher.tiling import Pixels, Tiling
from veilvit_shared.protocol.backbones import Geometry
from veilvit_shared.protocol.messages import Message


class Choices(NamedTuple):
    """What was done to each sent tile, shaped (images, tiles)."""

    places: NDArray[np.intp]  # where in the photo it was cut, in reading order
    turns: NDArray[np.intp]


class Cipher(Message):
    one_order: ClassVar[bool]  # the key orders the tiles, the same way in every image
    has_gaps: ClassVar[bool]  # they cost accuracy, and a near-duplicate would fill them in
    warning: ClassVar[str] = ""  # for the owner, before anything is sent

    tiling: Tiling
    key: ImageKey

    @model_validator(mode="after")
    def _key_fits_tiling(self) -> Self:
        if (len(self.key.blocks), len(self.key.values)) != self.key_sizes(self.tiling):
            raise ValueError("the key does not fit the tiling")
        return self

    @classmethod
    def key_sizes(cls, tiling: Tiling) -> tuple[int, int]:
        """The paper's N and L: how many blocks and how many values a key permutes."""
        return tiling.tiles if cls.one_order else 0, tiling.patch_values

    @classmethod
    @abstractmethod
    def tiling_for(cls, geometry: Geometry, photo_side: float = math.inf) -> Tiling:
        """The default for a backbone, and photos with this typical short side."""

    @classmethod
    def crop_multiple(cls, tiling: Tiling) -> int:
        """A photo's side is cut to a multiple of this before it is resized."""
        return 1

    @property
    def value_order(self) -> NDArray[np.intp]:
        """The pixel key over a whole tile."""
        return self.tiling.in_every_patch(self.key.values)

    @abstractmethod
    def unkeyed_tiles(self, images: Pixels) -> tuple[Pixels, Choices]:
        """All of `encrypt` but the pixel key: (images, tiles, 3, tile, tile)."""

    @abstractmethod
    def encrypt(self, images: Pixels) -> Pixels:
        """(images, rows, columns, 3) to what is sent: (images, tiles, values)."""

    @abstractmethod
    def decrypt(self, sent: Pixels) -> Pixels:
        """All that the key gives back, as (images, rows, columns, 3)."""
