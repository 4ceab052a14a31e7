"""A file's pixels, from the library that reads its format whole.

Pillow reads 8-bit photos. It would clip or drop part of anything deeper, so that becomes a `Scan`.
The other libraries are imported late, since most queries need none of them.
"""

import io
import re
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from veilvit_shared.errors import PhotoError
from veilvit_shared.photos.finding import FORMATS
from veilvit_shared.photos.opening import MAX_PIXELS, open_image
from veilvit_shared.photos.scans import Scan

Decoded = Image.Image | Scan

_MINISWHITE, _MINISBLACK, _RGB = range(3)  # TIFF's photometric interpretations
_SMALLER_THAN_A_THUMBNAIL = 16  # times, in area


def decode(file: IO[bytes]) -> Decoded:
    """A Pillow image has read only its header so far. Libraries' own errors pass through."""
    head = file.read(132)
    file.seek(0)
    return next((read for mark, read in _DECODERS if re.match(mark, head, re.DOTALL)), _pillow)(
        file
    )


def scan_of(values: NDArray[Any], **about: Any) -> Scan:
    """For (rows, columns), or with channels last. A second or a fourth channel is opacity."""
    values = np.atleast_3d(values)
    if values.shape[2] in (2, 4):
        values, about["opacity"] = values[..., :-1], values[..., -1:]
    return Scan(values, **about)


def _pillow(file: IO[bytes]) -> Image.Image:
    try:
        image = open_image(file)
    except UnidentifiedImageError:
        cause = "It is empty, or not an image in a known format."
        raise PhotoError(cause, f"Use {FORMATS}.") from None
    if image.format in ("GIF", "PNG", "WEBP", "AVIF"):  # a phone's JPEG or HEIC has a main image
        _check_size(image.width * image.height, getattr(image, "n_frames", 1))
    return image


def _deep_png(file: IO[bytes]) -> Scan:
    import imagecodecs

    header = _pillow(file)
    orientation = header.getexif().get(ExifTags.Base.Orientation, 1)
    file.seek(0)
    values = imagecodecs.png_decode(file.read())
    return scan_of(values, orientation=orientation, profile=header.info.get("icc_profile"))


def _netpbm(file: IO[bytes]) -> Scan:
    from netpbmfile import NetpbmFile

    image = NetpbmFile(io.BytesIO(file.read()))
    _check_size(image.width * image.height, image.frames)
    # 65,535 often only says that the file has 16 bits.
    return scan_of(image.asarray(), window=(0, image.maxval) if image.maxval < 65535 else None)


def _tiff(file: IO[bytes]) -> Decoded:
    from tifffile import TiffFile

    with TiffFile(file) as tiff:
        main, *others = tiff.series
        page, sizes = main.keyframe, dict(zip(main.axes, main.shape, strict=True))
        pixels = page.imagelength * page.imagewidth
        channels = sizes.get("S", 1) * sizes.get("C", 1)
        pages = main.size // (pixels * channels) + sum(
            not (other.keyframe.is_reduced or other.keyframe.is_mask)
            and other.size * _SMALLER_THAN_A_THUMBNAIL > main.size
            for other in others
        )
        _check_size(pixels, pages)
        colours = 3 if page.photometric == _RGB else 1
        ordinary = page.bitspersample <= 8 and page.sampleformat == 1 and channels == colours
        if ordinary or page.photometric not in (_MINISWHITE, _MINISBLACK, _RGB):
            file.seek(0)
            return _pillow(file)
        has_alpha = channels == colours + 1 == page.samplesperpixel and any(page.extrasamples)
        if channels not in (1, 3) and not has_alpha and (colours, channels) != (3, 4):
            raise PhotoError(
                f"It has {channels} bands or channels, and a model reads one or three.",
                "Save those that matter as a grey or an RGB image.",
            )
        planes = [number for number, axis in enumerate(main.axes) if axis in "CS"]
        values = np.moveaxis(main.asarray(), planes, range(-len(planes), 0))
        values = values.reshape(page.imagelength, page.imagewidth, channels)
        if channels in (2, 4) and not (has_alpha and _is_a_mask(values[..., -1])):
            values = values[..., :-1]
        return scan_of(
            values,
            window=(0, 255) if values.dtype == np.uint8 else None,
            inverted=page.photometric == _MINISWHITE,
            orientation=page.tags.valueof("Orientation", 1),
            profile=page.iccprofile,
        )


def _is_a_mask(band: NDArray[Any]) -> bool:
    """Aerial photos call their infrared band alpha. A real one is mostly opaque or clear."""
    return bool(np.mean((band == 0) | (band == band.max())) > 0.5)


def _dicom(file: IO[bytes]) -> Scan:
    from pydicom import dcmread, pixels

    dicom = dcmread(file)
    if "Rows" not in dicom:
        raise PhotoError("It is a DICOM file without an image.", "Leave it out.")
    _check_size(dicom.Rows * dicom.Columns, int(dicom.get("NumberOfFrames") or 1))
    syntax, kind = dicom.file_meta.TransferSyntaxUID, dicom.PhotometricInterpretation
    try:
        values = pixels.pixel_array(dicom)
    except RuntimeError:
        if "pylibjpeg" in pixels.get_decoder(syntax).available_plugins or not syntax.is_compressed:
            raise
        raise PhotoError(
            f"It is compressed as {syntax.name}, which needs more decoders.",
            'In veilvit\'s folder, run `pip install ".[dicom]"`.',
        ) from None
    _check_size(0, values.size // (dicom.Rows * dicom.Columns * dicom.SamplesPerPixel))
    whole = (0, 2**dicom.BitsStored - 1) if dicom.get("BitsStored", 32) <= 8 else None
    if kind == "PALETTE COLOR":
        colours = pixels.apply_color_lut(values, dicom)
        return scan_of((colours >> 8 * (colours.itemsize - 1)).astype(np.uint8), window=(0, 255))
    rescale = (dicom.get("RescaleSlope") or 1, dicom.get("RescaleIntercept") or 0)
    if rescale != (1, 0) or dicom.get("ModalityLUTSequence"):
        values, whole = pixels.apply_modality_lut(values, dicom), None
    stated = [np.ravel(dicom.get(name)).tolist() for name in ("WindowCenter", "WindowWidth")]
    (centre, *_), (width, *_) = stated  # the first is the default view
    if centre is not None and width is not None and width > 1 and values.ndim == 2:
        whole = (centre - width / 2, centre + width / 2 - 1)
    return scan_of(values, window=whole, inverted=kind == "MONOCHROME1")


def _check_size(pixels: int, pages: int) -> None:
    if pixels > MAX_PIXELS:
        raise Image.DecompressionBombError
    if pages > 1:
        raise PhotoError(
            f"It has {pages:,} pages or frames, and a model reads one image.",
            "Save each one that matters as a file of its own.",
        )


_DECODERS: list[tuple[bytes, Callable[[IO[bytes]], Decoded]]] = [
    (rb".{128}DICM", _dicom),
    (rb"II[*+]\0|MM\0[*+]", _tiff),
    (rb"P[2356]\s", _netpbm),
    (rb"\x89PNG.{20}\x10", _deep_png),
]
