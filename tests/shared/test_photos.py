import io
import os
import re
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import png
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps
from skimage import data

from veilvit_owner.data.photo_files import photo_bytes, photos_under
from veilvit_shared.errors import PhotoError
from veilvit_shared.photos.reading import read_photo

CAT = Image.fromarray(data.chelsea())


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def difference(first, second):
    return np.abs(read_photo(first, 224).astype(int) - read_photo(second, 224)).mean()


def test_a_photo_of_the_right_size_is_unchanged_in_every_form(tmp_path):
    pixels = data.chelsea()[:224, :224]
    Image.fromarray(pixels).save(tmp_path / "cat.png")
    for photo in (
        pixels,
        Image.fromarray(pixels),
        tmp_path / "cat.png",
        saved(Image.fromarray(pixels)),
    ):
        assert np.array_equal(read_photo(photo, 224), pixels)


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM"])
def test_formats(kind):
    assert difference(saved(CAT, kind), CAT) < 4


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo = saved(CAT, kind, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(CAT, exif=exif))))
    assert difference(photo, np.asarray(upright)) < 4


def test_a_mistyped_exif_tag_does_not_matter():
    tags = struct.pack("<HHII", 0x0112, 3, 1, 3) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert difference(saved(CAT, "JPEG", exif=exif), CAT.rotate(180)) < 4


@pytest.mark.parametrize("exif", [b"Exif\0\0II*\0", b"Exif\0\0" + bytes(20)])
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_damaged_exif_does_not_matter(kind, exif):
    assert difference(saved(CAT, kind, exif=exif, dpi=(72, 72)), CAT) < 4


def test_cmyk_and_transparent_images():
    assert difference(saved(CAT.convert("CMYK"), "JPEG"), CAT) < 4
    assert read_photo(saved(Image.new("RGBA", (9, 9))), 4).min() == 255


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF"])
def test_no_file_is_reduced_to_its_first_page(kind):
    with pytest.raises(PhotoError, match="2 pages or frames"):
        read_photo(saved(CAT, kind, save_all=True, append_images=[CAT.rotate(90)]), 8)


def test_a_slide_scanners_large_profile_does_no_harm():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + bytes(2**21)
    profile = struct.pack(">I", len(profile)) + profile[4:]
    assert difference(saved(CAT, icc_profile=profile), CAT) < 1


def test_a_named_pipe_is_refused_at_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "x.jpg")
    for read in (photo_bytes, lambda path: read_photo(path, 8)):
        with pytest.raises(PhotoError, match="pipe"):
            read(pipe)


def test_arrays_and_tensors_read_as_their_photo():
    pixels = np.array(CAT)
    first = torch.tensor(pixels).permute(2, 0, 1)
    learning = (first / 255).requires_grad_()
    for photo in (first, learning, first.float(), pixels / 255, pixels * np.uint16(257)):
        assert difference(photo, CAT) == 0
    assert difference((first / 255).bfloat16(), CAT) < 0.5
    assert difference(first[:1], pixels[..., 0]) == difference(io.BytesIO(saved(CAT)), CAT) == 0


@pytest.mark.parametrize(
    ("photo", "cause"),
    [
        (None, "type NoneType"),
        (7, "type int"),
        ([[1, 2]], "type list"),
        (np.zeros((2, 3, 8, 8)), "shape"),
        (np.zeros((0, 8, 3), np.uint8), "shape"),
        (np.full((8, 8), "a"), "array of <U1"),
        (torch.linspace(-2, 2, 192).view(3, 8, 8), "normalisation"),
    ],
)
def test_a_wrong_type_gets_our_own_error(photo, cause):
    with pytest.raises(PhotoError, match=cause):
        read_photo(photo, 8)


def test_a_colour_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_for_blue = re.sub(
        b"[rb]XYZ", lambda tag: b"bXYZ" if tag[0] == b"rXYZ" else b"rXYZ", profile
    )
    swapped = Image.fromarray(np.asarray(CAT)[..., ::-1])
    assert difference(swapped, CAT) > 20
    for kind in ("PNG", "JPEG", "TIFF", "WEBP"):
        assert difference(saved(swapped, kind, icc_profile=red_for_blue), CAT) < 4


@pytest.mark.parametrize("orientation", [1, 6])
def test_heic(orientation):
    """The files hold scikit-image's cat at 192 px, and were written by pillow-heif."""
    assert (
        difference(Path(__file__).with_name(f"cat-{orientation}.heic"), CAT.resize((192, 128))) < 4
    )


def test_a_heic_is_read_whole_and_not_from_its_thumbnail():
    pillow_heif.from_pillow(CAT).save(plain := io.BytesIO())
    with_thumbnail = pillow_heif.from_pillow(CAT)
    with_thumbnail.info["thumbnails"] = [200]
    with_thumbnail.save(file := io.BytesIO())
    assert pillow_heif.open_heif(file).info["thumbnails"] == [200]
    assert np.array_equal(read_photo(file.getvalue(), 64), read_photo(plain.getvalue(), 64))


def test_a_large_jpeg_is_read_as_its_lossless_twin():
    large = CAT.resize((2706, 1800))
    assert difference(saved(large, "JPEG", quality=95), large) < 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("side", [16_000, 40_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    png = saved(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    with pytest.raises(PhotoError, match="250 megapixels"):
        read_photo(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:], 224)


def test_a_photo_past_pillows_own_limit_is_read():
    large = saved(Image.new("L", (14_000, 13_000), 99), "JPEG")
    assert 2 * Image.MAX_IMAGE_PIXELS < 14_000 * 13_000
    assert (read_photo(large, 8) == 99).all()


def test_the_client_leaves_its_host_as_it_was():
    host = """
import os, sys, warnings
import httpx, numpy, pydantic
from PIL import Image

def state():
    return Image.MAX_IMAGE_PIXELS, "HEIF" in Image.OPEN, list(warnings.filters), dict(os.environ)

before = state()
from veilvit_client import *
from veilvit_shared.photos.reading import read_photo
read_photo(sys.argv[1], 8)
assert state() == before
"""
    subprocess.run([sys.executable, "-c", host, Path(__file__).with_name("cat-1.heic")], check=True)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["PNG", "JPEG", "WEBP", "TIFF", "GIF", "BMP", "PPM"]), st.data())
def test_a_damaged_file_gives_pixels_or_a_photo_error(kind, choices):
    content = bytearray(saved(CAT.resize((24, 16)), kind))
    content[choices.draw(st.integers(0, 99))] = choices.draw(st.integers(0, 255))
    try:
        pixels = read_photo(bytes(content[: choices.draw(st.integers(0, 2000))]), 8)
    except PhotoError as error:
        assert error.hint
    else:
        assert pixels.shape == (8, 8, 3)


def clean_twin(path):
    """Decoded by another library, and laid on white."""
    width, height, rows, info = png.Reader(filename=path).asRGBA()
    values = np.array(list(rows)).reshape(height, width, 4) / (2 ** info["bitdepth"] - 1)
    colour, alpha = values[..., :3], values[..., 3:]
    return (255 * (colour * alpha + 1 - alpha)).round().astype(np.uint8)


def test_real_files_of_every_kind(unpack):
    upright = unpack("formats") / "exif" / "Landscape_1.jpg"
    for path in photos_under(upright.parent):
        assert difference(path, upright) < 4, path.name
    for path in photos_under(unpack("formats") / "png"):
        if path.name.startswith("x"):  # PngSuite's damaged files
            continue
        assert difference(path, clean_twin(path)) < 1, path.name
