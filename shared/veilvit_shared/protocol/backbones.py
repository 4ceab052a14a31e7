"""The timm architectures that the server will build, and what they take as input."""

import difflib
import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from veilvit_shared.errors import InputError

Pooling = Literal["token", "mean"]
_SWIN_TILE = 16
_MOST_VIT_TILES_ACROSS = 28  # attention costs the square of the number of tiles


@dataclass(frozen=True)
class Geometry(ABC):
    """What owner and server must know of an architecture without loading torch."""

    patch_sizes: ClassVar[range]
    has_positions: ClassVar[bool]  # position rows, which can make up for scrambled blocks
    ordered_pooling: ClassVar[Pooling]  # where a tile's number says where it was cut

    depth: int  # transformer layers
    patch: int
    tile: int
    grid: int  # tiles along one side of a whole image

    @property
    def image_size(self) -> int:
        return self.grid * self.tile

    @property
    def inner_patch(self) -> int | None:
        """The patch, if a tile holds several."""
        return None if self.patch == self.tile else self.patch

    @abstractmethod
    def timm_arguments(self) -> dict[str, Any]: ...

    @abstractmethod
    def with_patch(self, patch: int) -> Self:
        """The image becomes the nearest whole number of tiles."""

    def can_read(self, tiles: int, pooling: Pooling) -> bool:
        return tiles <= self.grid**2


class VitGeometry(Geometry):
    """A tile is one patch."""

    patch_sizes, has_positions, ordered_pooling = range(2, 33), True, "token"

    def timm_arguments(self) -> dict[str, Any]:
        return {"patch_size": self.patch, "img_size": self.image_size}

    def with_patch(self, patch: int) -> Self:
        grid = min(round(self.image_size / patch), _MOST_VIT_TILES_ACROSS)
        return replace(self, patch=patch, tile=patch, grid=grid)


class SwinGeometry(Geometry):
    """A tile is several patches across, and the tiles are laid out on a square."""

    patch_sizes, has_positions, ordered_pooling = range(2, 17), False, "mean"

    def timm_arguments(self) -> dict[str, Any]:
        # This size keeps the pretrained windows, and any other is then padded to fit them.
        windows = {"img_size": 56 * self.patch, "strict_img_size": False}
        return {"patch_size": self.patch, "drop_path_rate": 0, **windows}

    def with_patch(self, patch: int) -> Self:
        tile = patch * round(_SWIN_TILE / patch)
        return replace(self, patch=patch, tile=tile, grid=round(self.image_size / tile))

    def can_read(self, tiles: int, pooling: Pooling) -> bool:
        is_square = math.isqrt(tiles) ** 2 == tiles
        return super().can_read(tiles, pooling) and is_square and pooling == "mean"


_NAMES = """
    vit_tiny_patch16_224 vit_tiny_patch16_384
    vit_small_patch8_224 vit_small_patch16_224 vit_small_patch16_384
    vit_small_patch32_224 vit_small_patch32_384
    vit_base_patch8_224 vit_base_patch16_224 vit_base_patch16_384
    vit_base_patch32_224 vit_base_patch32_384
    vit_large_patch16_224 vit_large_patch16_384 vit_large_patch32_224 vit_large_patch32_384
    vit_small_patch14_dinov2 vit_base_patch14_dinov2 vit_large_patch14_dinov2
    vit_small_patch14_reg4_dinov2 vit_base_patch14_reg4_dinov2 vit_large_patch14_reg4_dinov2
    deit_tiny_patch16_224 deit_small_patch16_224 deit_base_patch16_224 deit_base_patch16_384
    deit3_small_patch16_224 deit3_medium_patch16_224 deit3_base_patch16_224
    deit3_large_patch16_224
    swin_tiny_patch4_window7_224 swin_small_patch4_window7_224 swin_base_patch4_window7_224
"""


def _geometry(name: str) -> Geometry:
    patch = int(re.findall(r"patch(\d+)", name)[0])
    # DINOv2 runs at 224 px too: its own 518 px would cost six times as much.
    size = 384 if name.endswith("_384") else 224
    if name.startswith("swin"):
        return SwinGeometry(12 if "_tiny_" in name else 24, patch, _SWIN_TILE, size // _SWIN_TILE)
    return VitGeometry(24 if "_large_" in name else 12, patch, patch, size // patch)


ARCHITECTURES = {name: _geometry(name) for name in _NAMES.split()}
DEFAULT_BACKBONE = "vit_small_patch16_224"


def architecture_of(backbone: str) -> str:
    """The architecture in a timm name such as `vit_small_patch16_224.dino`."""
    architecture = backbone.partition(".")[0]
    if architecture not in ARCHITECTURES:
        nearest = difflib.get_close_matches(architecture, ARCHITECTURES, n=3, cutoff=0.5)
        raise InputError(
            f"Unknown backbone {backbone!r}.",
            "Choose one of timm's plain ViTs or Swins, "
            f"such as {', '.join(nearest or [DEFAULT_BACKBONE])}.",
        )
    return architecture


def geometry_of(backbone: str, patch: int | None = None) -> Geometry:
    own = ARCHITECTURES[architecture_of(backbone)]
    return own.with_patch(patch) if patch else own
