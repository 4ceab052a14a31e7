"""Finding labelled photos: in class folders, flat or in splits, in a zip of them, or in a CSV."""

import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from veilvit_owner.data import label_files, photo_files
from veilvit_owner.data.label_files import SPLIT_NAMES
from veilvit_owner.reporter import Reporter
from veilvit_shared.errors import InputError, PhotoError
from veilvit_shared.parallel import Result, in_parallel
from veilvit_shared.photos.finding import NOT_A_PHOTO, is_photo
from veilvit_shared.protocol.messages import MAX_CLASSES

LAYOUT_HINT = (
    "Give a folder or zip with a folder for each class, such as photos/cat/ and photos/dog/, "
    "or a CSV of file and label."
)


class Labelled(NamedTuple):
    path: Path
    label: str


@dataclass(frozen=True)
class Dataset:
    source: Path
    splits: dict[str, list[Labelled]]  # a flat folder is all "train"
    passed_over: list[tuple[Path | str, str]]  # a file or a line, and the reason

    def report_passed_over(self, reporter: Reporter) -> None:
        for reason in dict.fromkeys(why for _, why in self.passed_over):
            places = (place for place, why in self.passed_over if why == reason)
            reporter.warn_of_each([f"Left out {place}: {reason}" for place in places])

    def for_training(self) -> tuple[list[Labelled], list[Labelled]]:
        """Training photos, and validation photos where the folder has its own."""
        if "train" not in self.splits:
            raise InputError(f"{self.source} has no training photos.", LAYOUT_HINT)
        return self.splits["train"], self.splits.get("validation", [])

    def for_testing(self) -> list[Labelled]:
        return next(self.splits[s] for s in ("test", "validation", "train") if s in self.splits)


def root_of(source: Path) -> Path:
    """What the photos' paths start from."""
    return source.parent if _is_table(source) else source


def find_dataset(source: Path) -> Dataset:
    if _is_table(source):
        dataset = _from_table(source)
    elif source.is_dir() or photo_files.is_archive(source):
        dataset = _from_folders(source)
    else:
        cause = "is not a folder, a zip or a CSV" if source.exists() else "does not exist"
        raise InputError(f"{source} {cause}.", LAYOUT_HINT)
    if not dataset.splits:
        raise InputError(f"There are no photos with a class in {source}.", LAYOUT_HINT)
    return dataset


def _relative(path: Path, source: Path) -> Path:
    """From the source's root. A CSV may also name a photo elsewhere, by its whole path."""
    root = root_of(source)
    return path.relative_to(root) if path.is_relative_to(root) else path.absolute()


def file_digests(dataset: Dataset) -> dict[Labelled, str]:
    """Of the photos for training and validation. That of a file which can't be read is empty."""
    photos = [photo for split in dataset.for_training() for photo in split]
    digests = in_parallel(photo_files.file_digest, (photo.path for photo in photos))
    return dict(zip(photos, digests, strict=True))


def contents_digest(digests: dict[Labelled, str], source: Path) -> str:
    """Changes if a photo is added, removed, edited or relabelled, but not if the folder moves."""
    listing = ((str(_relative(p.path, source)), p.label, digest) for p, digest in digests.items())
    return photo_files.digest(ascii(sorted(listing)).encode())


def classes_of(photos: Iterable[Labelled], source: Path) -> list[str]:
    classes = sorted({photo.label for photo in photos})
    if len(classes) == 1:
        raise InputError(
            f"{source} has photos of only one class ({classes[0]}), and training needs two.",
            LAYOUT_HINT,
        )
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"{source} has {len(classes):,} classes.", f"Keep at most {MAX_CLASSES:,}."
        )
    return classes


def readable(
    photos: Sequence[Labelled],
    results: Iterable[Result | PhotoError],
    task: str,
    reporter: Reporter,
) -> Iterator[tuple[Labelled, Result]]:
    """Each photo with its result, reporting progress and those that could not be read."""
    unreadable = []
    for done, (photo, result) in enumerate(zip(photos, results, strict=True), 1):
        if isinstance(result, PhotoError):
            unreadable.append(f"Left out {photo.path}: {result.message}")
        else:
            yield photo, result
        reporter.progress(task, done / len(photos))
    reporter.warn_of_each(unreadable)


def _is_table(source: Path) -> bool:
    return source.suffix.lower() in label_files.SUFFIXES and source.is_file()


def _from_table(table: Path) -> Dataset:
    dataset = Dataset(table, {}, [])
    seen: dict[Path, label_files.Entry] = {}
    for entry in label_files.read_entries(table):
        place = f"{table}, line {entry.line}"
        if not (entry.path and entry.label):
            lack = "label" if entry.path else "photo in a known format"
            dataset.passed_over.append((place, f"it names no {lack}."))
            continue
        split = SPLIT_NAMES.get(entry.split.lower() or "train")
        if split is None:
            raise InputError(f"{place}: {entry.split!r} is no split.", "Write train, val or test.")
        first = seen.setdefault(entry.path, entry)
        if first is entry:
            dataset.splits.setdefault(split, []).append(Labelled(entry.path, entry.label))
        elif (first.label, first.split) != (entry.label, entry.split):
            raise InputError(
                f"{place}, gives {entry.path} another label or split than line {first.line}.",
                "Keep one of the two.",
            )
    return dataset


def _from_folders(source: Path) -> Dataset:
    root = _unwrapped(source)
    passed_over: list[tuple[Path | str, str]] = []
    parents, folders = [("train", root)], photo_files.folders(root)
    if _has_splits(folders):
        parents = [(SPLIT_NAMES[f.name.lower()], f) for f in folders if _is_split(f)]
        passed_over += ((f, "it is not a split.") for f in folders if not _is_split(f))
    else:
        _refuse_misplaced_splits(root, folders)
    splits: dict[str, list[Labelled]] = {}
    for split, parent in parents:
        passed_over += (
            (path, "it is in no class folder.") for path in photo_files.photos_in(parent)
        )
        for folder in photo_files.folders(parent):
            label, files = _class_name(folder), list(photo_files.files_under(folder))
            if photos := [Labelled(path, label) for path in files if is_photo(path.name)]:
                splits.setdefault(split, []).extend(photos)
                passed_over += ((p, NOT_A_PHOTO) for p in files if not is_photo(p.name))
            else:
                passed_over.append((folder, "it holds no photos in a known format."))
    return Dataset(source, splits, passed_over)


def _unwrapped(source: Path) -> Path:
    """Archives often hold one folder around all the rest, and unpack to it."""
    root = source
    while len(inner := photo_files.folders(root)) == 1 and not _has_splits(inner):
        below = photo_files.folders(inner[0])
        only_folders = (
            photo_files.is_archive(source) and below and not photo_files.photos_in(inner[0])
        )
        if not (len(below) > 1 or only_folders or _has_splits(below)):
            break
        root = inner[0]
    return root


def _refuse_misplaced_splits(root: Path, folders: list[Path]) -> None:
    """Read as classes, these would send the test photos for training."""
    if len(folders) > 1 and all(map(_is_split, folders)):
        raise InputError(f"The splits in {root} hold no class folders.", LAYOUT_HINT)
    for folder in folders:
        if len([inner for inner in photo_files.folders(folder) if _is_split(inner)]) > 1:
            raise InputError(
                f"{folder} has splits of its own.",
                "Put the splits first, as in train/cat and test/cat, or give a CSV.",
            )


def _is_split(folder: Path) -> bool:
    return folder.name.lower() in SPLIT_NAMES


def _has_splits(folders: list[Path]) -> bool:
    """Beside "bus" and "car", a folder "train" is a class. A split holds class folders."""
    with_classes = [
        folder for folder in folders if _is_split(folder) and photo_files.folders(folder)
    ]
    if len({SPLIT_NAMES[folder.name.lower()] for folder in with_classes}) > 1:
        return True
    others = (folder for folder in folders if with_classes and not _is_split(folder))
    if other := next((f for f in others if next(photo_files.photos_under(f), None)), None):
        raise InputError(
            f"It is unclear whether {with_classes[0]} is a split or, like {other.name}, a class.",
            "If it is a split, give that folder itself; if it is a class, rename it.",
        )
    return bool(with_classes)


def _class_name(folder: Path) -> str:
    """The same text, whichever system wrote the name."""
    return unicodedata.normalize("NFC", os.fsencode(folder.name).decode(errors="backslashreplace"))
