"""Images of more than 8 bits a channel, which Pillow would clip or leave nearly black."""

import re
import sys

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from veilvit_shared.photos.opening import Source, open_image

_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
# Scanners and cameras often keep 8 or 12 bits in a 16-bit file.
_WHITES = (255, 4095, 65535)
_PHOTOMETRIC_TAG, _WHITE_IS_ZERO = 262, 0


def in_eight_bits(image: Image.Image, source: Source | None) -> Image.Image:
    """`source` is the file that `image` has just been opened from, if any."""
    if image.mode.startswith(("I", "F")):
        deep = np.nan_to_num(np.asarray(image, np.float32))
        pixels = _scaled(deep, (1, *_WHITES) if image.mode == "F" else _WHITES)
        if getattr(image, "tag_v2", {}).get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO:
            pixels = 255 - pixels
        if "transparency" in image.info:
            pixels[deep == image.info["transparency"]] = 255
        return Image.fromarray(pixels)
    if source and (low_bytes := _low_bytes_of_dark_colour(image, source)) is not None:
        deep = np.asarray(image) * np.float32(256) + low_bytes
        colour_and_alpha = [part for part in np.dsplit(deep, [3]) if part.size]
        return Image.fromarray(np.dstack([_scaled(part, _WHITES) for part in colour_and_alpha]))
    return image


def _scaled(deep: NDArray[np.floating], whites: tuple[int, ...]) -> NDArray[np.uint8]:
    brightest = float(deep.max())
    white = next((top for top in whites if brightest <= top), brightest)
    return (deep.clip(0) * (255 / white)).round().astype(np.uint8)


def _low_bytes_of_dark_colour(image: Image.Image, source: Source) -> NDArray[np.uint8] | None:
    """Of 16-bit colour Pillow keeps the high bytes. Told the wrong byte order, it keeps the low."""
    if not (isinstance(image, ImageFile.ImageFile) and image.tile):
        return None
    arguments = image.tile[0].args
    layout, *rest = arguments if isinstance(arguments, tuple) and arguments else (arguments,)
    found = re.fullmatch(r"(RGB[AX]?;16)([BLN])", str(layout))
    if not found or np.asarray(image)[..., :3].max() > 4095 // 256:
        return None
    swapped = found[1] + _OTHER_BYTE_ORDER[found[2]]
    with open_image(source) as again:
        again.tile = [
            tile._replace(args=(swapped, *rest) if rest else swapped) for tile in again.tile
        ]
        return np.asarray(again)
