"""A fair sample of a data set, held in memory, for the work that is done locally."""

import itertools
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from veilvit_owner.datasets import Labelled, readable
from veilvit_owner.reporter import Reporter
from veilvit_owner.sources import photo_bytes
from veilvit_shared.errors import PhotoError
from veilvit_shared.photos import read_each, read_for, read_photo_and_side
from veilvit_shared.tiling import Pixels, Tiling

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
            sides.append(read_photo_and_side(photo_bytes(photo.path), 1)[1])
    return statistics.median_low(sides or [math.inf])


def draw_sample(
    photos: Sequence[Labelled], most: int, tiling: Tiling, reporter: Reporter
) -> Sample:
    """The classes take turns, so that any first part of the sample is balanced too."""
    by_class = defaultdict(list)
    for photo in random.Random(0).sample(photos, len(photos)):
        by_class[photo.label].append(photo)
    rounds = itertools.zip_longest(*by_class.values())
    chosen = list(itertools.islice(filter(None, itertools.chain.from_iterable(rounds)), most))

    size = tiling.image_size
    sample = Sample(np.empty((len(chosen), size, size, 3), np.uint8), [], [])
    results = read_each(lambda photo: read_for(tiling, photo_bytes(photo.path)), chosen)
    for photo, pixels in readable(chosen, results, "Reading a sample", reporter):
        sample.pixels[len(sample.paths)] = pixels
        sample.paths.append(photo.path)
        sample.labels.append(photo.label)
    return sample._replace(pixels=sample.pixels[: len(sample.paths)])
