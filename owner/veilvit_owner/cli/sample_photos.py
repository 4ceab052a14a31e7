"""A small data set, cropped from the photos that scikit-image ships."""

from pathlib import Path

from PIL import Image
from skimage import data

from veilvit_shared.files import refuse_existing

_SOURCES = {
    "brick": data.brick,
    "cat": data.chelsea,
    "coffee": data.coffee,
    "galaxies": data.hubble_deep_field,
    "grass": data.grass,
    "tissue": data.immunohistochemistry,
}
_CROPS_DOWN = 5
_CROPS_ACROSS = {"train": 4, "test": 2}


def write_samples(root: Path) -> None:
    """Training crops come from the left of each photo and test crops from the right."""
    refuse_existing(root)
    for label, load in _SOURCES.items():
        photo = Image.fromarray(load())
        # Within a split, neighbouring crops overlap by half. The splits share no pixel.
        steps_across = sum(count + 1 for count in _CROPS_ACROSS.values())
        step = min(photo.width // steps_across, photo.height // (_CROPS_DOWN + 1))
        for split, across in _CROPS_ACROSS.items():
            edge = 0 if split == "train" else photo.width - (across + 1) * step
            folder = root / split / label
            folder.mkdir(parents=True)
            for number in range(_CROPS_DOWN * across):
                row, column = divmod(number, across)
                left, top = edge + column * step, row * step
                crop = photo.crop((left, top, left + 2 * step, top + 2 * step))
                crop.save(folder / f"{label}-{number:02}.png")
