"""The timm architectures that the server will build, and what they take as input."""

import difflib
import re
from typing import Any, Literal, NamedTuple

from veilvit_shared.errors import InputError

_SWIN_TILE = 16
_MOST_VIT_TILES_ACROSS = 28  # attention costs the square of the number of tiles


class Geometry(NamedTuple):
    family: Literal["vit", "swin"]
    depth: int
    patch: int
    tile: int  # one patch for a ViT, and several across for a Swin
    grid: int  # tiles along one side of a whole image

    @property
    def image_size(self) -> int:
        return self.grid * self.tile

    @property
    def patch_sizes(self) -> range:
        return range(2, 17 if self.family == "swin" else 33)

    @property
    def timm_arguments(self) -> dict[str, Any]:
        if self.family == "vit":
            return {"patch_size": self.patch, "img_size": self.image_size}
        # This size keeps the checkpoint's windows, and any other is then padded to fit them.
        windows = {"img_size": 56 * self.patch, "strict_img_size": False}
        return {"patch_size": self.patch, "drop_path_rate": 0, **windows}

    def with_patch(self, patch: int | None) -> "Geometry":
        """The image becomes the nearest whole number of tiles."""
        if patch is None or patch == self.patch:
            return self
        if self.family == "swin":
            tile = patch * round(_SWIN_TILE / patch)
            return self._replace(patch=patch, tile=tile, grid=round(self.image_size / tile))
        grid = min(round(self.image_size / patch), _MOST_VIT_TILES_ACROSS)
        return self._replace(patch=patch, tile=patch, grid=grid)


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
        depth = 12 if "_tiny_" in name else 24
        return Geometry("swin", depth, patch, _SWIN_TILE, size // _SWIN_TILE)
    return Geometry("vit", 24 if "_large_" in name else 12, patch, patch, size // patch)


ARCHITECTURES = {name: _geometry(name) for name in _NAMES.split()}
DEFAULT_BACKBONE = "vit_small_patch16_224"


def architecture_of(backbone: str) -> str:
    """The architecture in a timm checkpoint name such as `vit_small_patch16_224.dino`."""
    architecture = backbone.partition(".")[0]
    if architecture not in ARCHITECTURES:
        nearest = difflib.get_close_matches(architecture, ARCHITECTURES, n=3, cutoff=0.5)
        raise InputError(
            f"Unknown backbone {backbone!r}.",
            "Choose one of timm's plain ViTs or Swins, "
            f"such as {', '.join(nearest or [DEFAULT_BACKBONE])}.",
        )
    return architecture
