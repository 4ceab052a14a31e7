"""Reading every photo once before anything is sent, and choosing what goes where."""

import secrets
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from veilvit_owner.datasets import Labelled, file_digest, readable
from veilvit_owner.near_duplicates import THUMBNAIL, Fingerprint, find_near_duplicates, fingerprint
from veilvit_owner.reporter import Reporter
from veilvit_shared.errors import InputError
from veilvit_shared.messages import Split
from veilvit_shared.photos import read_each, read_photo

_VALIDATION_SHARE = 0.1
_MAX_VALIDATION_PHOTOS = 5000
_REPEATS_NAMED = 20
_FEWEST_SCENES = 3


@dataclass(frozen=True, eq=False)
class Surveyed:
    path: Path
    label: str
    sha256: str
    fingerprint: Fingerprint


def survey(photos: Sequence[Labelled], reporter: Reporter) -> list[Surveyed]:
    """The photos that can be read. The others are reported."""

    def read(photo: Labelled) -> Surveyed:
        thumbnail = read_photo(photo.path, THUMBNAIL)
        return Surveyed(photo.path, photo.label, file_digest(photo.path), fingerprint(thumbnail))

    results = readable(photos, read_each(read, photos), "Reading photos", reporter)
    return [surveyed for _, surveyed in results]


def without_near_duplicates(photos: list[Surveyed], reporter: Reporter) -> list[Surveyed]:
    repeats = find_near_duplicates(
        [photo.fingerprint for photo in photos],
        lambda fraction: reporter.progress("Looking for near-duplicates", fraction),
    )
    kept = [photo for number, photo in enumerate(photos) if number not in repeats]
    lost = Counter(photos[number].label for number in repeats)
    left = Counter(photo.label for photo in kept)
    for label, count in lost.items():
        if left[label] < min(count, _FEWEST_SCENES):
            raise InputError(
                f"Class {label!r} is nearly all near-duplicates ({count} of {count + left[label]} "
                "photos), which in mosaic would fill in each other's gaps.",
                "Add other scenes, or pass --keep-near-duplicates if the server may see these.",
            )
    for repeat, first in sorted(repeats.items())[:_REPEATS_NAMED]:
        reporter.warn(f"Left out {photos[repeat].path}: a near-duplicate of {photos[first].path}")
    if repeats:
        reporter.warn(
            f"Near-duplicates left out: {len(repeats)} of {len(photos)} photos. "
            "In mosaic they would fill in each other's gaps."
        )
    return kept


def divide(train: list[Surveyed], validation: list[Surveyed]) -> dict[Split, list[Surveyed]]:
    """Both splits in secret order, holding out part of each class if there is no validation."""
    source = secrets.SystemRandom()
    train = source.sample(train, len(train))
    if not validation:
        share = min(_VALIDATION_SHARE, _MAX_VALIDATION_PHOTOS / len(train))
        copies = Counter(photo.sha256 for photo in train)
        by_class = defaultdict(list)
        for photo in train:
            by_class[photo.label].append(photo)
        validation = []
        for photos in by_class.values():
            # A photo with a copy in training would flatter the validation accuracy.
            unique = [photo for photo in photos if copies[photo.sha256] == 1]
            validation += unique[: min(max(1, round(share * len(photos))), len(photos) - 1)]
        held_out = set(validation)
        train = [photo for photo in train if photo not in held_out]
    if not validation:
        raise InputError(
            "There are too few different photos to hold any out for validation.",
            "Add more: ten or more a class is a sensible least.",
        )
    return {"train": train, "validation": source.sample(validation, len(validation))}
