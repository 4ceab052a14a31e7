import io

import numpy as np
import png
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom.data import get_testdata_file
from pydicom.pixels import get_decoder
from pydicom.uid import JPEGLSLossless
from skimage import data

from scans import dicom, tiff
from veilvit_owner import Options
from veilvit_owner.data.listing import Labelled
from veilvit_shared.cipher.tiling import Tiling
from veilvit_shared.errors import InputError, PhotoError
from veilvit_shared.photos import read_for

PAPER = Options(scheme="paper")
COLOUR = data.astronaut()[::4, ::3]
GREY = np.asarray(Image.fromarray(COLOUR).convert("L"))
PLANES, DEEP = COLOUR.transpose(2, 0, 1), GREY.astype(np.int32)


def difference(first, second, tiling=None):
    tiling = tiling or PAPER.tiling()
    return np.abs(read_for(tiling, first).astype(int) - read_for(tiling, second)).mean()


def hot(values, value):
    (values := values.copy())[60, 80] = value
    return values


def deep_png(values):
    png.from_array(values.reshape(len(values), -1), "RGB;16").write(file := io.BytesIO())
    return file.getvalue()


def tiling_for(folder, files, window=None, rare=0):
    for number, content in enumerate(files):
        (folder / f"{number}.dcm").write_bytes(content)
    photos = [
        Labelled(folder / f"{number}.dcm", str(number < rare)) for number in range(len(files))
    ]
    return Options(scheme="paper", window=window).tiling_for(photos)


CORNER = np.indices(GREY.shape).sum(axis=0) < 60
SEPARATE = {"photometric": "rgb", "planarconfig": "separate"}
FILES = {
    "signed CT": (tiff((DEEP * 5 - 1000).astype(np.int16)), GREY),
    "float just over one": (tiff(hot(GREY / np.float32(255), 1.02)), GREY),
    "float with no data": (tiff(hot(hot(GREY / 255, -9999).T, np.nan).T), GREY),
    "12 bits, hot pixel": (tiff(hot(GREY * np.uint16(16), 4096)), GREY),
    "12 bits, no data in a corner": (
        tiff(np.where(CORNER, np.uint16(65535), GREY * np.uint16(16))),
        np.where(CORNER, np.uint8(255), GREY),
    ),
    "10 bits": (tiff(GREY * np.uint16(4)), GREY),
    "14 bits in LZW": (tiff(GREY * np.uint16(64), compression="lzw"), GREY),
    "white is zero": (tiff(~GREY * np.uint16(257), photometric="miniswhite"), GREY),
    "on its side": (tiff(np.rot90(GREY * np.uint16(16)), extratags=[(274, "H", 1, 6)]), GREY),
    "ImageJ's channels": (tiff(PLANES, imagej=True, metadata={"axes": "CYX"}), COLOUR),
    "infrared as alpha": (tiff(np.dstack([COLOUR, GREY[::-1]]), photometric="rgb"), COLOUR),
    "planar 12 bits": (tiff(PLANES * np.uint16(16), **SEPARATE), COLOUR),
    "planar 8 bits in 16": (tiff(PLANES.astype(np.uint16), **SEPARATE), COLOUR),
    "planar bands": (tiff(PLANES, **SEPARATE | {"photometric": "minisblack"}), COLOUR),
    "float colour": (tiff(COLOUR / np.float32(255), photometric="rgb"), COLOUR),
    "12-bit PNG": (deep_png(COLOUR * np.uint16(16)), COLOUR),
    "16-bit PNG": (deep_png(COLOUR * np.uint16(257)), COLOUR),
    "PGM": (b"P5 171 128 1020\n" + (DEEP * 4).astype(">u2").tobytes(), GREY),
    "12-bit PPM": (
        b"P6 171 128 65535\n" + (COLOUR * np.uint16(16)).astype(">u2").tobytes(),
        COLOUR,
    ),
    "MONOCHROME1": (dicom((255 - DEEP) * 16, "MONOCHROME1"), GREY),
    "rescale and window": (
        dicom(
            DEEP, RescaleSlope=2, RescaleIntercept=-100, WindowCenter=[156, 9], WindowWidth=[512, 9]
        ),
        GREY,
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_scan_reads_as_its_photo_with_a_models_window_and_without(name, tmp_path):
    content, right = FILES[name]
    for tiling in (PAPER.tiling(), tiling_for(tmp_path, [content])):
        assert difference(content, right, tiling) < 1.5


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (tiff(np.dstack([COLOUR] * 2), photometric="minisblack", planarconfig="contig"), "6 bands"),
        (tiff(PLANES[:2], imagej=True, metadata={"axes": "CYX"}), "2 bands"),
        (tiff(PLANES, imagej=True, metadata={"axes": "ZYX"}), "3 pages"),
        (dicom(PLANES[:2]), "2 pages"),
        (b"P5 171 128 255\n" + PLANES.tobytes(), "3 pages"),
    ],
    ids=range(5),
)
def test_no_scan_is_reduced_to_its_first_page_or_band(content, cause):
    with pytest.raises(PhotoError, match=cause):
        read_for(PAPER.tiling(), content)


@pytest.mark.parametrize("kind", ["RLE", "jp2klossless", "jpeg_ls_lossless", "bigendian"])
def test_dicom_compressions(kind):
    plain, compressed = (get_testdata_file(f"MR_small{end}.dcm") for end in ("", f"_{kind}"))
    assert read_for(PAPER.tiling(), plain).std() > 40
    assert difference(plain, compressed) == 0


def test_a_missing_decoder_is_named(monkeypatch):
    monkeypatch.setattr(get_decoder(JPEGLSLossless), "_available", {})
    with pytest.raises(PhotoError, match=r"JPEG-LS.*\[dicom\]"):
        read_for(PAPER.tiling(), get_testdata_file("MR_small_jpeg_ls_lossless.dcm"))


def test_one_window_holds_for_bright_and_dim_scans_despite_an_odd_one(tmp_path):
    files = [dicom(DEEP * 8 // dimming - 1000) for dimming in (1, 2) * 15] + [dicom(DEEP * 100)]
    tiling = tiling_for(tmp_path, files)
    assert tiling.format_version == 3
    assert difference(files[0], GREY, tiling) < 1.5
    assert difference(files[1], GREY // 2, tiling) < 1.5
    flat = np.pad(DEEP[:50], [(0, 78), (0, 0)]) * 8 - 1000
    assert difference(dicom(hot(flat, 32767)), dicom(flat), tiling) == 0
    for other_scale in (files[-1], dicom(DEEP * 8 + 24), tiff(GREY / 255)):
        with pytest.raises(PhotoError, match="far from the model's intensity window"):
            read_for(tiling, other_scale)


def test_the_scans_of_a_rare_class_are_not_refused(tmp_path):
    empty, cells = dicom(DEEP // 32 + 100), dicom(DEEP * 16)
    tiling = tiling_for(tmp_path, [empty] + [cells] * 40, rare=1)
    assert read_for(tiling, empty).max() < 10
    assert difference(cells, GREY, tiling) < 1


def test_stated_windows_and_the_flag(tmp_path):
    files = [dicom(DEEP * n, WindowCenter=128 * n, WindowWidth=256 * n) for n in (2, 40)]
    assert difference(*files, tiling_for(tmp_path, files)) < 1
    assert str(tiling_for(tmp_path, files[:1] * 19 + files[1:]).window) == "0:511"
    narrow = tiling_for(tmp_path, files[:1], "0:127.5")
    assert difference(files[0], np.minimum(DEEP * 4, 255).astype(np.uint8), narrow) == 0
    unstated = [dicom(DEEP * n) for n in (1, 16)]
    with pytest.raises(InputError, match=r"different scales.*--window each"):
        tiling_for(tmp_path, unstated)
    assert difference(*unstated, tiling_for(tmp_path, unstated, "each")) < 1
    for wrong in ("5", "9:1", "a:b", "0:inf", 7):
        with pytest.raises(InputError, match="LOW:HIGH"):
            Options(window=wrong)


def test_a_model_from_before_windows_reads_ten_bits_as_it_learned_them():
    stored = Tiling(scheme="paper", image_size=224, tile=16, cell=16)
    assert difference(FILES["10 bits"][0], GREY // 4, stored) < 1
    assert difference(FILES["12 bits, hot pixel"][0], GREY, stored) < 1


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(sorted(FILES)), st.integers(0, 500), st.integers(0, 255))
def test_a_damaged_scan_gives_pixels_or_a_photo_error(name, place, byte):
    (content := bytearray(FILES[name][0]))[place] = byte
    try:
        assert read_for(PAPER.tiling(), content).shape == (224, 224, 3)
    except PhotoError as error:
        assert error.hint
