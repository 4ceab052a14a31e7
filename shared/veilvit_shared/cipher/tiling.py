"""How a photo is cut into tiles. It is chosen per model and travels in the invitation."""

import functools
from typing import Annotated, Literal, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from veilvit_shared.errors import InputError
from veilvit_shared.protocol.messages import Message

Scheme = Literal["mosaic", "paper"]
Strength = Annotated[float, Field(ge=0, le=4)]
Pixels = NDArray[np.uint8]
Value = TypeVar("Value", bound=np.generic)
TURNS = 8
_FIRST_DETAILED = 0.38  # in files that state none
BIT_DEPTHS = (8, 10, 12, 14, 16)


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


class Window(Message):
    """The values of a scan that become black and white."""

    low: float
    high: float
    usual: tuple[float, float]  # what the training photos span, to tell a query on another scale
    narrowest: float  # the least range of any usual one of them

    def __str__(self) -> str:
        return f"{self.low:g}:{self.high:g}"


class Tiling(Message):
    """A square grid of cells, centred on the photo, with one tile in the middle of each cell."""

    scheme: Scheme
    image_size: int = Field(ge=2, le=2048)
    tile: int = Field(ge=1)
    cell: int = Field(ge=1)
    patch: int | None = Field(default=None, ge=1)  # if the pixel key covers less than a tile
    turned: bool = False
    standard_turns: bool = False  # if turned: by each tile's own slope, and not at random
    tint: tuple[Strength, Strength] = (0, 0)  # for a detailed photo and a smooth one
    detailed: float = Field(default=_FIRST_DETAILED, gt=0.3, le=1)  # the detail that counts as such
    grain: float = Field(default=0, ge=0, le=64)  # a deviation, in levels of 255
    window: Window | None = None  # for images of more than 8 bits
    bit_depths: tuple[Annotated[int, Field(ge=1, le=32)], ...] = (8, 12, 16)  # tried if it has none

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if not self.tile <= self.cell <= self.image_size // 2:
            raise ValueError("a tile must fit its cell, and two cells the image")
        if self.patch and self.tile % self.patch:
            raise ValueError("a tile must be a whole number of patches")
        return self

    @property
    def format_version(self) -> Literal[1, 2, 3]:
        """Of a file that holds it, so that a reader that would ignore a field refuses it."""
        if self.window or self.detailed != _FIRST_DETAILED:
            return 3
        return 2 if self.standard_turns else 1

    @property
    def grid(self) -> int:
        """Tiles along one side."""
        return self.image_size // self.cell

    @property
    def tiles(self) -> int:
        return self.grid**2

    @property
    def values(self) -> int:
        return 3 * self.tile**2

    @property
    def patch_values(self) -> int:
        """How many values the pixel key shuffles."""
        return 3 * (self.patch or self.tile) ** 2

    @functools.lru_cache(maxsize=8)  # noqa: B019 - a tiling is a small value
    def in_every_patch(self, order: tuple[int, ...]) -> NDArray[np.intp]:
        """An order of a patch's values, as the order of a tile's."""
        side = self.patch or self.tile
        across = self.tile // side
        numbers = np.arange(self.values).reshape(3, across, side, across, side)
        patches = numbers.transpose(1, 3, 0, 2, 4).reshape(across**2, -1)
        spread = np.empty(self.values, np.intp)
        spread[patches] = patches[:, np.asarray(order)]
        return spread

    @property
    def kept_lines(self) -> NDArray[np.intp]:
        """The rows of a photo that tiles cover. The columns are the same."""
        margin = (self.image_size - (self.grid - 1) * self.cell - self.tile) // 2
        return (margin + self.cell * np.arange(self.grid)[:, None] + np.arange(self.tile)).ravel()

    def cut(self, images: Pixels) -> Pixels:
        """(images, rows, columns, 3) to (images, tiles, 3, tile, tile), in reading order."""
        size = self.image_size
        if images.dtype != np.uint8 or images.shape[1:] != (size, size, 3):
            raise InputError(
                f"Images must be uint8 of shape (n, {size}, {size}, 3), "
                f"not {images.dtype} of shape {images.shape}.",
                "`read_for` brings a photo to that form.",
            )
        return self.cut_any(images)

    def cut_any(self, images: NDArray[Value]) -> NDArray[Value]:
        kept = images.take(self.kept_lines, axis=1).take(self.kept_lines, axis=2)
        cells = kept.reshape(-1, self.grid, self.tile, self.grid, self.tile, 3)
        return cells.transpose(0, 1, 3, 5, 2, 4).reshape(-1, self.tiles, 3, self.tile, self.tile)

    def paste(self, tiles: Pixels) -> Pixels:
        """Tiles laid side by side in reading order, as images. It undoes a gapless `cut`."""
        cells = tiles.reshape(-1, self.grid, self.grid, 3, self.tile, self.tile)
        side = self.grid * self.tile
        return cells.transpose(0, 1, 4, 2, 5, 3).reshape(-1, side, side, 3)
