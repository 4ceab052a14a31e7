"""Finding labelled photos in a folder of class folders, flat or divided into splits."""

import hashlib
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from veilvit_owner.reporter import Reporter
from veilvit_shared.errors import InputError, PhotoError
from veilvit_shared.messages import MAX_CLASSES
from veilvit_shared.parallel import Result, in_parallel
from veilvit_shared.photos import find_photos, is_clutter, is_photo

_SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
_PATHS_NAMED = 10
LAYOUT_HINT = "Give each class a folder of photos, such as photos/cat/ and photos/dog/."


class Labelled(NamedTuple):
    path: Path
    label: str


@dataclass(frozen=True)
class Dataset:
    root: Path
    splits: dict[str, list[Labelled]]  # a flat folder is all "train"
    passed_over: list[Path]  # photos in no class, and folders with no place or no photos

    def report_passed_over(self, reporter: Reporter) -> None:
        for path in self.passed_over[:_PATHS_NAMED]:
            reporter.warn(
                f"Left out {path}: it is not a class folder with photos in a known format."
            )
        if len(self.passed_over) > _PATHS_NAMED:
            reporter.warn(f"Left out {len(self.passed_over) - _PATHS_NAMED} more like those.")

    def for_training(self) -> tuple[list[Labelled], list[Labelled]]:
        """Training photos, and validation photos where the folder has its own."""
        if "train" not in self.splits:
            raise InputError(f"{self.root} has no photos under train/.", LAYOUT_HINT)
        return self.splits["train"], self.splits.get("validation", [])

    def for_testing(self) -> list[Labelled]:
        return next(self.splits[s] for s in ("test", "validation", "train") if s in self.splits)


def find_dataset(root: Path) -> Dataset:
    if not root.is_dir():
        cause = "is a file, not a folder" if root.exists() else "does not exist"
        raise InputError(f"{root} {cause}.", LAYOUT_HINT)
    folders = _folders(root)
    if len(folders) == 1 and _has_splits(_folders(folders[0])):  # as an archive unpacks
        folders = _folders(folders[0])
    passed_over = []
    if _has_splits(folders):
        parents = [(_SPLIT_NAMES[f.name.lower()], f) for f in folders if _is_split(f)]
        passed_over = [folder for folder in folders if not _is_split(folder)]
    else:
        parents = [("train", root)]
    splits: dict[str, list[Labelled]] = {}
    for split, parent in parents:
        passed_over += sorted(p for p in parent.iterdir() if is_photo(p.name) and p.is_file())
        for folder in _folders(parent):
            label = _class_name(folder)
            if photos := [Labelled(path, label) for path in find_photos(folder)]:
                splits.setdefault(split, []).extend(photos)
            else:
                passed_over.append(folder)
    if not splits:
        raise InputError(f"There are no photos in class folders in {root}.", LAYOUT_HINT)
    return Dataset(root, splits, passed_over)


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


def classes_of(photos: Iterable[Labelled], root: Path) -> list[str]:
    classes = sorted({photo.label for photo in photos})
    if len(classes) == 1:
        raise InputError(
            f"{root} has photos of only one class ({classes[0]}), and training needs two or more.",
            LAYOUT_HINT,
        )
    if len(classes) > MAX_CLASSES:
        raise InputError(f"{root} has {len(classes):,} classes.", f"Keep at most {MAX_CLASSES:,}.")
    return classes


def readable(
    photos: Sequence[Labelled],
    results: Iterable[Result | PhotoError],
    task: str,
    reporter: Reporter,
) -> Iterator[tuple[Labelled, Result]]:
    """Each photo with its result, reporting progress and those that could not be read."""
    for done, (photo, result) in enumerate(zip(photos, results, strict=True), 1):
        if isinstance(result, PhotoError):
            reporter.warn(f"Left out {photo.path}: {result.message}")
        else:
            yield photo, result
        reporter.progress(task, done / len(photos))


def _folders(parent: Path) -> list[Path]:
    return sorted(path for path in parent.iterdir() if path.is_dir() and not is_clutter(path.name))


def _is_split(folder: Path) -> bool:
    return folder.name.lower() in _SPLIT_NAMES


def _has_splits(folders: list[Path]) -> bool:
    """Beside "bus" and "car", a folder "train" is a class. A split holds class folders."""
    with_classes = [folder for folder in folders if _is_split(folder) and _folders(folder)]
    if len({_SPLIT_NAMES[folder.name.lower()] for folder in with_classes}) > 1:
        return True
    others = (folder for folder in folders if not _is_split(folder))
    other = next((folder for folder in others if next(find_photos(folder), None)), None)
    if with_classes and other:
        raise InputError(
            f"It is unclear whether {with_classes[0]} is a split or, like {other.name}, a class.",
            "If it is a split, give that folder itself; if it is a class, rename it.",
        )
    return bool(with_classes)


def _class_name(folder: Path) -> str:
    """The same text, whichever system wrote the name."""
    return unicodedata.normalize("NFC", os.fsencode(folder.name).decode(errors="backslashreplace"))
