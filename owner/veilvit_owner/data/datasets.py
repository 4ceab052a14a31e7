"""Finding labelled photos: in class folders, in a zip of them, in a table, or in memory."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from veilvit_owner.data import label_files, photo_files
from veilvit_owner.data.class_folders import ClassFolders, layout_hint, own_tables
from veilvit_owner.data.columns import has_a_label_title
from veilvit_owner.data.conventions import MAYBE_NO_LABEL, split_of
from veilvit_owner.data.in_memory import as_table
from veilvit_owner.data.listing import LAYOUT_HINT, Dataset, DataSource, Labelled
from veilvit_owner.data.tables import read_rows
from veilvit_owner.reporter import Reporter
from veilvit_shared.errors import InputError, PhotoError
from veilvit_shared.parallel import Result, in_parallel
from veilvit_shared.protocol.messages import MAX_CLASSES

# A path, a pandas frame, a sequence of (image, label), a mapping of splits, or a `DataSource`.
Photos = Any


def as_source(photos: Photos) -> DataSource:
    source = photos if isinstance(photos, DataSource) else DataSource(photos)
    is_path = isinstance(source.photos, str | os.PathLike)
    return replace(source, photos=Path(source.photos)) if is_path else source


def find_dataset(photos: Photos, reporter: Reporter | None = None) -> Dataset:
    """The `reporter` is told what was left out, also before an error."""
    source = as_source(photos)
    held = None if isinstance(source.photos, Path) else photo_files.HeldPhotos()
    dataset = Dataset(held.root if held else source.photos, source.settings, held=held)
    try:
        if source.class_level not in (None, 1, 2):
            raise InputError(f"--class-level can't be {source.class_level}.", "Choose 1 or 2.")
        _read_memory(dataset, source, held) if held else _read_files(dataset, source)
        if not dataset.splits:
            cause = f"There are no photos with a class in {dataset.source}."
            raise InputError(cause, layout_hint(dataset.source))
        _check_groups(dataset, source)
        labels = {photo.label for photo in dataset.splits.get("train", [])}
        dataset.doubts += (
            f"{label!r} is taken as a class. If it stands for no label, remove those photos."
            for label in sorted(filter(MAYBE_NO_LABEL.match, labels))
        )
    finally:
        if reporter:
            dataset.report(reporter)
    return dataset


def file_digests(dataset: Dataset) -> dict[Labelled, str]:
    """Of the photos for training and validation. That of a file which can't be read is empty."""
    photos = [photo for split in dataset.for_training() for photo in split]
    digests = in_parallel(photo_files.file_digest, (photo.path for photo in photos))
    return dict(zip(photos, digests, strict=True))


def contents_digest(digests: dict[Labelled, str], source: Path) -> str:
    """Changes if a photo is added, removed, edited or relabelled, but not if the folder moves."""
    root = source.parent if _is_table(source) else source

    def relative(path: Path) -> Path:
        """A table may also name a photo elsewhere, by its whole path."""
        return path.relative_to(root) if path.is_relative_to(root) else path.absolute()

    listing = ((str(relative(photo.path)), photo.label, sha) for photo, sha in digests.items())
    return photo_files.digest(ascii(sorted(listing)).encode())


def classes_of(photos: Iterable[Labelled], source: Path) -> list[str]:
    classes = sorted({photo.label for photo in photos})
    if len(classes) == 1:
        raise InputError(
            f"{source} has photos of only one class ({classes[0]}), and training needs two.",
            layout_hint(source),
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


def _read_memory(dataset: Dataset, source: DataSource, held: photo_files.HeldPhotos) -> None:
    parts = source.photos if isinstance(source.photos, Mapping) else {"train": source.photos}
    for name, data in parts.items():
        if (split := split_of(str(name))) is None:
            raise InputError(f"The key {name!r} is no split.", "Use train, val or test.")
        read_rows(dataset, as_table(data, held, name), source, Path(), split)


def _read_files(dataset: Dataset, source: DataSource) -> None:
    path = dataset.source
    if _is_table(path):
        return read_rows(dataset, label_files.read_table(path), source, path.parent)
    if not (path.is_dir() or photo_files.is_archive(path)):
        cause = "is not a folder, a zip or a table" if path.exists() else "does not exist"
        raise InputError(f"{path} {cause}.", LAYOUT_HINT)
    folders = ClassFolders(dataset, source)
    for_tables = sorted(source.settings.keys() - {"class_level", "group_by_folder"})
    for split, folder in folders.split_folders():
        tables = map(label_files.read_table, [] if source.class_level else own_tables(folder))
        # Beside class folders, a table may hold only captions.
        needed = for_tables or len(photo_files.folders(folder)) < 2
        if table := next((each for each in tables if needed or has_a_label_title(each)), None):
            read_rows(dataset, table, source, folder, split)
            listed = {photo.path for photos in dataset.splits.values() for photo in photos}
            unlisted = (each for each in photo_files.photos_under(folder) if each not in listed)
            reason = f"{table.place.name} gives it no label. --class-level 1 reads the folders."
            dataset.passed_over += ((each, reason) for each in unlisted)
        elif for_tables and split == "train":
            flag = for_tables[0].replace("_", "-")
            raise InputError(f"--{flag} needs a table, and {path} is none.", layout_hint(path))
        else:
            folders.read(split, folder)


def _check_groups(dataset: Dataset, source: DataSource) -> None:
    if source.group_by_folder and not dataset.groups:
        raise InputError(
            f"The classes in {dataset.source} have no folders to group by.",
            "Lay the photos out as CLASS/GROUP/, or leave --group-by-folder out.",
        )
    sides = defaultdict(set)
    for split, photos in dataset.splits.items():
        for photo in photos:
            if group := dataset.groups.get(photo.path):
                sides[group].add(split)
    for group, splits in sides.items():
        doubt = f"Group {group!r} is in {' and '.join(sorted(splits))}, which flatters accuracy."
        if splits >= {"train", "validation"} and (source.group_column or source.group_by_folder):
            raise InputError(doubt, "Move it to one side, or have the split made for you.")
        if len(splits) > 1:
            dataset.doubts.append(doubt)
