import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from skimage import data

from aligned import form
from veilvit_owner.data.near_duplicates import find_near_duplicates
from veilvit_owner.data.photo_files import photos_under
from veilvit_shared.photos.reading import read_photo
from veilvit_shared.photos.scenes import THUMBNAIL, fingerprint

SCENES = [
    Image.fromarray(load()) for load in (data.chelsea, data.coffee, data.astronaut, data.rocket)
]
CHANGES = {
    "saved again": lambda photo: photo,
    "halved": lambda photo: photo.reduce(2),
    "shifted": lambda photo: photo.rotate(0, translate=(14, 3)),
    "tilted": lambda photo: ImageOps.crop(photo.rotate(1.5, Image.Resampling.BICUBIC), 6),
    "cropped": lambda photo: ImageOps.crop(photo, min(photo.size) // 15),
    "brighter": lambda photo: ImageEnhance.Brightness(photo).enhance(1.08),
    "mirrored": ImageOps.mirror,
}


def repeats(photos):
    return find_near_duplicates([fingerprint(read_photo(photo, THUMBNAIL)) for photo in photos])


def resaved(photo):
    photo.save(file := io.BytesIO(), "JPEG", quality=70)
    return file.getvalue()


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_copy_is_traced_to_its_photo(change):
    copies = [resaved(CHANGES[change](scene)) for scene in SCENES]
    assert repeats(SCENES + copies) == {4: 0, 5: 1, 6: 2, 7: 3}


def test_one_photo_is_kept_of_a_long_burst():
    shifts = np.random.default_rng(0).integers(-12, 12, (30, 2)).tolist()
    burst = [SCENES[1].crop((50 + x, 20 + y, 400 + x, 370 + y)) for x, y in shifts]
    assert repeats(burst) == dict.fromkeys(range(1, 30), 0)


def test_different_entries_in_one_form_are_not_copies():
    assert repeats([form(seed) for seed in range(20)]) == {}
    assert repeats([form(0)]) == {}


def test_plain_shapes_of_one_kind_are_not_copies():
    shapes = [Image.new("RGB", (224, 224), "white") for _ in range(20)]
    for number, shape in enumerate(shapes):
        ImageDraw.Draw(shape).circle((80 + 3 * number, 112), 30 + number * 7 % 40, "navy")
    assert repeats(shapes) == {}


def test_similar_photos_are_not_copies(unpack):
    assert repeats(photos_under(unpack("flowers") / "test" / "tulips")) == {}
