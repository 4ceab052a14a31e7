"""How a photo is cut into tiles. It is chosen per model and travels in the invitation."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from veilvit_shared.protocol.backbones import Geometry
from veilvit_shared.protocol.messages import Message

Scheme = Literal["mosaic", "paper"]
SCHEMES: tuple[Scheme, ...] = get_args(Scheme)
Strength = Annotated[float, Field(ge=0, le=4)]
Pixels = NDArray[np.uint8]


class Tiling(Message):
    """A square grid of cells, centred on the photo, with one tile in the middle of each cell."""

    scheme: Scheme
    image_size: int = Field(ge=2, le=2048)
    tile: int = Field(ge=1)
    cell: int = Field(ge=1)
    patch: int | None = Field(default=None, ge=1)  # if the pixel key covers less than a tile
    turned: bool = False
    tint: tuple[Strength, Strength] = (0, 0)  # for a detailed photo and a smooth one; see `veil`
    grain: float = Field(default=0, ge=0, le=64)  # a deviation, in levels of 255

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if not self.tile <= self.cell <= self.image_size // 2:
            raise ValueError("a tile must fit its cell, and two cells the image")
        if self.patch and self.tile % self.patch:
            raise ValueError("a tile must be a whole number of patches")
        altered = self.cell != self.tile or self.turned or any(self.tint) or self.grain
        if self.scheme == "paper" and altered:
            raise ValueError("paper has no gaps, turns, tint or grain")
        return self

    @classmethod
    def default(cls, scheme: Scheme, geometry: Geometry, photo_side: float = math.inf) -> Self:
        """For a backbone, and photos with this typical short side."""
        image_size, tile, most = geometry.image_size, geometry.tile, geometry.grid
        patch = None if geometry.patch == tile else geometry.patch
        if scheme == "paper":
            return cls(scheme=scheme, image_size=image_size, tile=tile, cell=tile, patch=patch)
        usual = round(most * 6 / 7)
        # Photos are cropped to whole pixels a cell, which must not cost a tiny one much.
        grids = (usual + change for change in (0, 1, -1, 2, -2) if usual + change <= most)
        grid = next((g for g in grids if photo_side % g <= photo_side / 10), usual)
        # The more a photo is enlarged, the smoother it is across a gap of the same width.
        enlargement = min(max(math.log(image_size / min(photo_side, image_size), 7), 0), 1)
        cell = round(tile * (22 + 10 * enlargement) / 16)
        return cls(
            scheme=scheme,
            image_size=grid * cell,
            tile=tile,
            cell=cell,
            patch=patch,
            turned=True,
            tint=(0.33, round(1 + 0.3 * enlargement, 2)),
            grain=4,
        )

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

    def in_every_patch(self, order: Sequence[int] | NDArray[np.intp]) -> NDArray[np.intp]:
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
        kept = images.take(self.kept_lines, axis=1).take(self.kept_lines, axis=2)
        cells = kept.reshape(-1, self.grid, self.tile, self.grid, self.tile, 3)
        return cells.transpose(0, 1, 3, 5, 2, 4).reshape(-1, self.tiles, 3, self.tile, self.tile)

    def paste(self, tiles: Pixels) -> Pixels:
        """Tiles laid side by side in reading order, as images. It undoes a gapless `cut`."""
        cells = tiles.reshape(-1, self.grid, self.grid, 3, self.tile, self.tile)
        side = self.grid * self.tile
        return cells.transpose(0, 1, 4, 2, 5, 3).reshape(-1, side, side, 3)
