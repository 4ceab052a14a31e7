"""A fair sample of a data set, held in memory, for the work that is done locally."""

import itertools
import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from veilvit_owner.datasets import Labelled
from veilvit_owner.reporter import Reporter
from veilvit_shared.errors import PhotoError
from veilvit_shared.photos import in_parallel, read_photo_and_side
from veilvit_shared.tiling import Pixels


class Sample(NamedTuple):
    pixels: Pixels  # (photos, rows, columns, 3)
    paths: list[Path]
    labels: list[str]
    short_sides: list[int]


def draw_sample(photos: Sequence[Labelled], most: int, size: int, reporter: Reporter) -> Sample:
    """The classes take turns, so that any first part of the sample is balanced too."""
    by_class = defaultdict(list)
    for photo in random.Random(0).sample(photos, len(photos)):
        by_class[photo.label].append(photo)
    rounds = itertools.zip_longest(*by_class.values())
    chosen = list(itertools.islice(filter(None, itertools.chain.from_iterable(rounds)), most))

    def read(photo: Labelled) -> tuple[Pixels, int] | PhotoError:
        try:
            return read_photo_and_side(photo.path, size)
        except PhotoError as error:
            return error

    sample = Sample(np.empty((len(chosen), size, size, 3), np.uint8), [], [], [])
    for done, (photo, result) in enumerate(zip(chosen, in_parallel(read, chosen), strict=True), 1):
        if isinstance(result, PhotoError):
            reporter.warn(f"Left out {photo.path}: {result.message}")
        else:
            sample.pixels[len(sample.paths)], side = result
            sample.paths.append(photo.path)
            sample.labels.append(photo.label)
            sample.short_sides.append(side)
        reporter.progress("Reading a sample", done / len(chosen))
    return sample._replace(pixels=sample.pixels[: len(sample.paths)])
