"""The one photo reader, for training and for queries alike."""

import io
import math
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import ExifTags, Image, ImageCms

from veilvit_shared.cipher import SCHEMES
from veilvit_shared.cipher.base import Cipher
from veilvit_shared.cipher.tiling import BIT_DEPTHS, Pixels, Tiling
from veilvit_shared.errors import PhotoError
from veilvit_shared.parallel import Item, Result, in_parallel
from veilvit_shared.photos.arrays import from_array
from veilvit_shared.photos.decoding import Decoded, decode
from veilvit_shared.photos.opening import MAX_PIXELS, open_file
from veilvit_shared.photos.scans import Scan

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Array(Protocol):
    """Such as NumPy's, or a tensor."""

    def __array__(self) -> Any: ...


Photo = str | Path | bytes | Image.Image | Array


def read_for(tiling: Tiling, photo: Photo) -> Pixels:
    """A photo as this tiling takes it: (rows, columns, 3)."""
    multiple = SCHEMES[tiling.scheme].crop_multiple(tiling)
    return read_photo(photo, tiling.image_size, tiling, multiple)


def encrypt_photo(cipher: Cipher, photo: Photo) -> Pixels:
    """Exactly what is sent for a photo, in training and in a query: (tiles, values)."""
    return cipher.encrypt(read_for(cipher.tiling, photo)[None])[0]


def read_photo(photo: Photo, size: int, tiling: Tiling | None = None, multiple: int = 1) -> Pixels:
    """A photo's upright central square in sRGB, as (size, size, 3).

    A scan is windowed as `tiling` says. The square's side is first cut to a `multiple`.
    """
    with opened(photo) as image:
        if isinstance(image, Scan):
            window, depths = (tiling.window, tiling.bit_depths) if tiling else (None, BIT_DEPTHS)
            image = image.in_eight_bits(window, depths)
        elif image is not photo and image.format != "HEIF":  # its draft may predate an edit
            # JPEG decodes quickly at 1/2, 1/4 or 1/8; the margin keeps the resize in charge.
            image.draft(None, (math.ceil(1.5 * size),) * 2)
        return _square(image, size, multiple)


def short_side(photo: Photo) -> int:
    with opened(photo) as image:
        return min(image.values.shape[:2] if isinstance(image, Scan) else image.size)


@contextmanager
def opened(photo: Photo) -> Iterator[Decoded]:
    """Whatever goes wrong with it, here or while it is used, is a PhotoError."""
    try:
        if isinstance(photo, bytes | bytearray | memoryview):
            yield decode(io.BytesIO(photo))
        elif isinstance(photo, str | os.PathLike):
            with open_file(Path(photo)) as file:
                yield decode(file)
        elif isinstance(photo, Image.Image):
            yield from_array(photo) if photo.mode.startswith(("I", "F")) else photo
        elif hasattr(photo, "__array__"):
            yield from_array(photo)
        elif hasattr(photo, "read"):
            yield decode(io.BytesIO(photo.read()))
        else:
            raise PhotoError(
                f"It is of type {type(photo).__name__}, and not a photo.",
                "Pass a path, a file's bytes, a Pillow image, an array or a tensor.",
            )
    except PhotoError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        cause = f"It has more than {MAX_PIXELS // 10**6} megapixels."
        raise PhotoError(cause, "Save a smaller copy.") from None
    except Exception as error:  # given a damaged file, decoders raise errors of every kind
        cause = getattr(error, "strerror", None) or " ".join(str(error).split()).rstrip(".")
        raise PhotoError(f"It can't be read: {cause}.", "Check the file.") from None


def read_each(
    read: Callable[[Item], Result], photos: Iterable[Item | PhotoError], threads: int | None = None
) -> Iterator[Result | PhotoError]:
    """Apply `read` on threads, in order. A photo that fails, now or earlier, yields its error."""

    def attempt(photo: Item | PhotoError) -> Result | PhotoError:
        try:
            return photo if isinstance(photo, PhotoError) else read(photo)
        except PhotoError as error:
            return error

    return in_parallel(attempt, photos, threads)


def _square(image: Image.Image, size: int, multiple: int) -> Pixels:
    profile, flat = image.info.get("icc_profile"), on_white(image)
    side = min(flat.size) // multiple * multiple or min(flat.size)
    left, top = (flat.width - side) / 2, (flat.height - side) / 2
    box = (left, top, left + side, top + side)
    square = flat.resize((size, size), Image.Resampling.BICUBIC, box, reducing_gap=3)
    # The central square is the same whichever way up the photo is, so turn the small copy.
    # Pillow's exif_transpose also rewrites the other tags, and fails on a mistyped one.
    with suppress(KeyError, TypeError, SyntaxError, struct.error):  # no orientation, or bad EXIF
        square = square.transpose(_UPRIGHT[image.getexif()[ExifTags.Base.Orientation]])
    return np.asarray(_in_srgb(square, profile))


def on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("RGB", "L", "CMYK") else image.convert("RGB")


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        # As in viewers, a profile that is damaged or meant for other channels is ignored.
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
                or image
            )
    return image.convert("RGB")
