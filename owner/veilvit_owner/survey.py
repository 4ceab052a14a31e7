"""Reading every photo once before anything is sent, and choosing what goes where."""

import hashlib
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from veilvit_owner.datasets import LAYOUT_HINT, Dataset, Labelled
from veilvit_owner.reporter import Reporter
from veilvit_shared.errors import InputError, PhotoError
from veilvit_shared.messages import MAX_CLASSES, Split
from veilvit_shared.photos import in_parallel, read_photo

_VALIDATION_SHARE = 0.1
_MAX_VALIDATION_PHOTOS = 5000


@dataclass(frozen=True, eq=False)
class Surveyed:
    path: Path
    label: str
    sha256: str


def file_digest(path: Path) -> str:
    """Empty for a file that can't be opened."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


def contents_digest(dataset: Dataset) -> str:
    """Changes if a photo is added, removed, edited or renamed, but not if the folder moves."""
    photos = [photo for split in dataset.for_training() for photo in split]
    digests = in_parallel(file_digest, (photo.path for photo in photos))
    listing = [
        (str(p.path.relative_to(dataset.root)), d) for p, d in zip(photos, digests, strict=True)
    ]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()


def survey(photos: Sequence[Labelled], size: int, reporter: Reporter) -> list[Surveyed]:
    """The photos that can be read. The others are reported."""

    def read(photo: Labelled) -> Surveyed | PhotoError:
        try:
            read_photo(photo.path, size)
        except PhotoError as error:
            return error
        return Surveyed(photo.path, photo.label, file_digest(photo.path))

    readable = []
    for done, (photo, result) in enumerate(zip(photos, in_parallel(read, photos), strict=True), 1):
        if isinstance(result, PhotoError):
            reporter.warn(f"Left out {photo.path}: {result.message}")
        else:
            readable.append(result)
        reporter.progress("Reading photos", done / len(photos))
    return readable


def classes_of(photos: Iterable[Labelled | Surveyed], root: Path) -> list[str]:
    classes = sorted({photo.label for photo in photos})
    if not classes:
        raise InputError(f"No photo in {root} can be read.", LAYOUT_HINT)
    if len(classes) == 1:
        raise InputError(
            f"{root} has photos of only one class ({classes[0]}), and training needs two or more.",
            LAYOUT_HINT,
        )
    if len(classes) > MAX_CLASSES:
        raise InputError(f"{root} has {len(classes):,} classes.", f"Keep at most {MAX_CLASSES:,}.")
    return classes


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
