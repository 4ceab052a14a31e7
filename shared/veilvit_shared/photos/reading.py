"""The one photo reader, for training and for queries alike."""

import io
import math
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from veilvit_shared.cipher import SCHEMES
from veilvit_shared.cipher.base import Cipher
from veilvit_shared.cipher.tiling import Pixels, Tiling
from veilvit_shared.errors import PhotoError
from veilvit_shared.parallel import Item, Result, in_parallel
from veilvit_shared.photos.bit_depth import in_eight_bits
from veilvit_shared.photos.opening import MAX_PIXELS, Source, open_image

MAX_FILE_BYTES = 2**30
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Photo = Source | Image.Image | Pixels


def read_for(tiling: Tiling, photo: Photo) -> Pixels:
    """A photo as this tiling takes it: (rows, columns, 3)."""
    multiple = SCHEMES[tiling.scheme].crop_multiple(tiling)
    return read_photo_and_side(photo, tiling.image_size, multiple)[0]


def encrypt_photo(cipher: Cipher, photo: Photo) -> Pixels:
    """Exactly what is sent for a photo, in training and in a query: (tiles, values)."""
    return cipher.encrypt(read_for(cipher.tiling, photo)[None])[0]


def read_photo(photo: Photo, size: int) -> Pixels:
    """A photo's upright central square in sRGB, as (size, size, 3)."""
    return read_photo_and_side(photo, size)[0]


def read_photo_and_side(photo: Photo, size: int, multiple: int = 1) -> tuple[Pixels, int]:
    """Also the original's short side. The square's side is first cut to a `multiple`."""
    try:
        if isinstance(photo, np.ndarray):
            photo = _from_array(photo)
        if isinstance(photo, Image.Image):
            return _square(photo, getattr(photo, "filename", None), size, multiple), min(photo.size)
        with open_image(photo) as image:
            side = min(image.size)
            if image.format != "HEIF":  # its draft is a thumbnail, which may predate an edit
                # JPEG decodes quickly at 1/2, 1/4 or 1/8; the margin keeps the resize in charge.
                image.draft(None, (math.ceil(1.5 * size),) * 2)
            return _square(image, photo, size, multiple), side
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        cause = f"It has more than {MAX_PIXELS // 10**6} megapixels."
        raise PhotoError(cause, "Save a smaller copy.") from None
    except UnidentifiedImageError:
        cause = "It is empty, or not an image in a known format."
        raise PhotoError(cause, "Use JPEG, PNG, WebP, HEIC, AVIF, TIFF, BMP or GIF.") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error) as error:
        cause = getattr(error, "strerror", None) or str(error).strip()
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


def _from_array(array: Pixels) -> Image.Image:
    if array.dtype != np.uint8 or array.shape[2:] not in ((), (3,), (4,)) or array.ndim < 2:
        raise PhotoError(
            f"It is an array of {array.dtype} with shape {array.shape}.",
            "Pass uint8 as (rows, columns), or with 3 or 4 channels last.",
        )
    return Image.fromarray(array)


def _square(image: Image.Image, source: Source | None, size: int, multiple: int) -> Pixels:
    profile = image.info.get("icc_profile")
    flat = _on_white(in_eight_bits(image, source))
    side = min(flat.size) // multiple * multiple or min(flat.size)
    left, top = (flat.width - side) / 2, (flat.height - side) / 2
    box = (left, top, left + side, top + side)
    square = flat.resize((size, size), Image.Resampling.BICUBIC, box, reducing_gap=3)
    # The central square is the same whichever way up the photo is, so turn the small copy.
    # Pillow's exif_transpose also rewrites the other tags, and fails on a mistyped one.
    with suppress(KeyError, TypeError, SyntaxError, struct.error):  # no orientation, or bad EXIF
        square = square.transpose(_UPRIGHT[image.getexif()[ExifTags.Base.Orientation]])
    return np.asarray(_in_srgb(square, profile))


def _on_white(image: Image.Image) -> Image.Image:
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
