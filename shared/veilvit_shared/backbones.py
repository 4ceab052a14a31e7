"""The timm architectures that the server will build, and what they take as input."""

import difflib
import re
from typing import NamedTuple

from veilvit_shared.errors import InputError


class Geometry(NamedTuple):
    image_size: int
    patch: int
    depth: int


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
"""

# DINOv2 runs at 224 px too: its own 518 px would cost six times as much.
ARCHITECTURES = {
    name: Geometry(
        image_size=384 if name.endswith("_384") else 224,
        patch=int(re.findall(r"patch(\d+)", name)[0]),
        depth=24 if "_large_" in name else 12,
    )
    for name in _NAMES.split()
}
DEFAULT_BACKBONE = "vit_small_patch16_224"


def architecture_of(backbone: str) -> str:
    """The architecture in a timm checkpoint name such as `vit_small_patch16_224.dino`."""
    architecture = backbone.partition(".")[0]
    if architecture not in ARCHITECTURES:
        nearest = difflib.get_close_matches(architecture, ARCHITECTURES, n=3, cutoff=0.5)
        raise InputError(
            f"Unknown backbone {backbone!r}.",
            f"Choose one of timm's plain ViTs, such as {', '.join(nearest or [DEFAULT_BACKBONE])}.",
        )
    return architecture
