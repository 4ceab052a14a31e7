"""The choices that are fixed when a model's keys are made."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Self

from veilvit_owner.data.listing import Labelled
from veilvit_owner.data.sampling import typical_side
from veilvit_owner.data.windows import AskedWindow, choose_window
from veilvit_owner.keystore.plan import Plan
from veilvit_owner.keystore.records import Keys
from veilvit_owner.method.keys import can_fix
from veilvit_shared.cipher import SCHEMES
from veilvit_shared.cipher.tiling import BIT_DEPTHS, Scheme, Tiling, Window
from veilvit_shared.errors import InputError
from veilvit_shared.protocol.backbones import DEFAULT_BACKBONE, Geometry, geometry_of


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a model is made. A choice that can't work raises InputError."""

    scheme: Scheme = "mosaic"
    backbone: str = DEFAULT_BACKBONE  # a timm name
    fixed_blocks: int = 0  # the paper's N_bs
    fixed_pixels: int = 0  # the paper's N_ps
    keep_near_duplicates: bool = False  # although in mosaic they give their scene away
    keep_shared_layout: bool = False  # although mosaic can't hide such images as forms
    patch_size: int | None = None  # if not the backbone's own
    window: AskedWindow = None  # (low, high) or "each", for images of more than 8 bits

    def __post_init__(self) -> None:
        if self.scheme not in SCHEMES:
            raise InputError(f"Unknown scheme {self.scheme!r}.", "Choose mosaic or paper.")
        if self.fixed_blocks and not SCHEMES[self.scheme].one_order:
            raise InputError(
                "--fixed-blocks has no meaning in mosaic, where each image has its own order.",
                "Leave it out, or add --scheme paper.",
            )
        if self.window not in (None, "each"):
            object.__setattr__(self, "window", _checked_window(self.window))
        own = geometry_of(self.backbone)
        if self.fixed_blocks and not own.has_positions:
            raise InputError(
                "--fixed-blocks has no meaning for a Swin, which has no position rows.",
                "Leave it out, or choose a ViT.",
            )
        if self.patch_size is not None and self.patch_size not in own.patch_sizes:
            raise InputError(
                f"The patch size can't be {self.patch_size} with this backbone.",
                f"Choose {own.patch_sizes[0]} to {own.patch_sizes[-1]}.",
            )
        tiling = self.tiling()
        for flag, fixed, size in (
            ("--fixed-blocks", self.fixed_blocks, tiling.tiles),
            ("--fixed-pixels", self.fixed_pixels, tiling.patch_values),
        ):
            if not can_fix(size, fixed):
                hint = f"Choose 0 to {size}, but not {size - 1}: one alone has nowhere to move."
                raise InputError(f"{flag} can't be {fixed} with this backbone.", hint)

    @classmethod
    def of(cls, keys: Keys, plan: Plan) -> Self:
        """Those that a model was made with."""
        window = keys.cipher.tiling.window
        return cls(
            scheme=keys.cipher.tiling.scheme,
            backbone=keys.backbone,
            fixed_blocks=keys.fixed_blocks,
            fixed_pixels=keys.fixed_pixels,
            keep_near_duplicates=plan.keep_near_duplicates,
            keep_shared_layout=plan.keep_shared_layout,
            patch_size=keys.network.geometry.patch,
            window=(window.low, window.high) if window else "each",
        )

    @property
    def leaves_out_near_duplicates(self) -> bool:
        return SCHEMES[self.scheme].has_gaps and not self.keep_near_duplicates

    @property
    def refuses_shared_layout(self) -> bool:
        return SCHEMES[self.scheme].has_gaps and not self.keep_shared_layout

    @property
    def geometry(self) -> Geometry:
        return geometry_of(self.backbone, self.patch_size)

    def tiling(self, photo_side: float = math.inf, window: Window | None = None) -> Tiling:
        tiling = SCHEMES[self.scheme].tiling_for(self.geometry, photo_side)
        return tiling.model_copy(update={"window": window, "bit_depths": BIT_DEPTHS})

    def tiling_for(self, photos: Sequence[Labelled]) -> Tiling:
        return self.tiling(typical_side(photos), choose_window(photos, self.window))


def _checked_window(window: Any) -> tuple[float, float]:
    with suppress(TypeError, ValueError):
        low, high = map(float, window.split(":") if isinstance(window, str) else window)
        if -math.inf < low < high < math.inf:
            return low, high
    hint = "Write LOW:HIGH, such as --window=-1000:400, or each."
    raise InputError(f"The window can't be {window!r}.", hint)


# A mapping names only some options, so a model that is picked up keeps its own for the rest.
Asked = Options | Mapping[str, Any]


def differences(asked: Asked, keys: Keys, plan: Plan) -> list[str]:
    """The options that a model was made with, where others are asked for."""
    if isinstance(asked, Options):
        asked = asdict(asked) | {"patch_size": asked.geometry.patch}
    asked = {name: value for name, value in asked.items() if value is not None}
    if "window" in asked:
        asked |= {"window": Options(window=asked["window"]).window}
    made_with = asdict(Options.of(keys, plan))
    if asked.get("backbone") == keys.network.architecture:
        del made_with["backbone"]
    return [f"{name} {own}" for name, own in made_with.items() if asked.get(name, own) != own]
