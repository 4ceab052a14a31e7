"""A fair sample of a data set, held in memory, for the work that is done locally."""

import math
import random
import statistics
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from veilvit_owner.data.datasets import readable
from veilvit_owner.data.listing import Labelled
from veilvit_owner.data.photo_files import photo_bytes
from veilvit_owner.reporter import Reporter
from veilvit_shared.cipher.tiling import Pixels, Tiling
from veilvit_shared.errors import PhotoError
from veilvit_shared.photos.reading import read_each, read_for, short_side
from veilvit_shared.training.examples import class_by_class

_PHOTOS_MEASURED = 41


class Sample(NamedTuple):
    pixels: Pixels  # (photos, rows, columns, 3)
    paths: list[Path]
    labels: list[str]


def typical_side(photos: Sequence[Labelled]) -> float:
    """The median short side of a few photos, which sets mosaic's gap."""
    sides = []
    for photo in random.Random(0).sample(photos, min(len(photos), _PHOTOS_MEASURED)):
        with suppress(PhotoError):
            sides.append(short_side(photo_bytes(photo.path)))
    return statistics.median_low(sides or [math.inf])


def in_turns(photos: Sequence[Labelled], most: int) -> list[Labelled]:
    """A seeded choice in which the classes take turns."""
    shuffled = random.Random(0).sample(photos, len(photos))
    numbers: dict[str, int] = {}  # by first appearance, so that no name's place is favoured
    order = class_by_class([numbers.setdefault(photo.label, len(numbers)) for photo in shuffled])
    return [shuffled[number] for number in order[:most]]


def draw_sample(
    photos: Sequence[Labelled], most: int, tiling: Tiling, reporter: Reporter
) -> Sample:
    chosen = in_turns(photos, most)
    size = tiling.image_size
    sample = Sample(np.empty((len(chosen), size, size, 3), np.uint8), [], [])
    results = read_each(lambda photo: read_for(tiling, photo_bytes(photo.path)), chosen)
    for photo, pixels in readable(chosen, results, "Reading a sample", reporter):
        sample.pixels[len(sample.paths)] = pixels
        sample.paths.append(photo.path)
        sample.labels.append(photo.label)
    return sample._replace(pixels=sample.pixels[: len(sample.paths)])
