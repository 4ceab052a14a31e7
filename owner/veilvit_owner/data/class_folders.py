"""Photos in a folder for each class, flat or in splits, on disk or in a zip."""

import os
import re
import unicodedata
from collections import Counter
from pathlib import Path

from veilvit_owner.data import conventions, photo_files
from veilvit_owner.data.conventions import (
    GROUPS,
    IMAGES,
    MASKS,
    PARTS,
    mentions_test,
    split_of,
    splits_among,
)
from veilvit_owner.data.listing import LAYOUT_HINT, Dataset, DataSource, Labelled
from veilvit_shared.errors import InputError
from veilvit_shared.photos.finding import NOT_A_PHOTO, is_photo

_AS_CLASSES = "--class-level 1 takes every folder as a class."
_UNSORTED = re.compile(rf"{IMAGES.pattern}|unknown|test|val", re.IGNORECASE)
_MASK = "it seems to be a mask or an annotation of other photos."


class ClassFolders:
    def __init__(self, dataset: Dataset, source: DataSource) -> None:
        self._dataset, self._source = dataset, source

    def split_folders(self) -> list[tuple[str, Path]]:
        """Each split's folder, with the training photos first."""
        root = self._dataset.source
        while len(inner := self._folders(root)) == 1 and not self._splits(inner):
            below = self._folders(inner[0])
            zipped = photo_files.is_archive(self._dataset.source)
            only_folders = zipped and below and not photo_files.photos_in(inner[0])
            if not (len(below) > 1 or only_folders or self._splits(below) or own_tables(inner[0])):
                break
            self._folders(root, noted=True)
            root = inner[0]  # archives often hold one folder around all the rest
        if not (splits := self._splits(inner)):
            return [("train", root)]
        self._leave_out([f for f in inner if f not in splits], "it is not a split.")
        found = [(split, self._inside(folder)) for folder, split in splits.items()]
        return sorted(found, key=lambda pair: pair[0] != "train")

    def read(self, split: str, parent: Path) -> None:
        self._leave_out(photo_files.photos_in(parent), "it is in no class folder.")
        outer = self._folders(parent, noted=True)
        inner = [folder for each in outer for folder in self._folders(each)]
        taught = {photo.label for photo in self._dataset.splits.get("train", [])}
        if split == "train" or not taught:
            level = self._source.class_level or self._class_level(parent, outer, inner)
        elif taught & set(map(_name, inner)) and not taught & set(map(_name, outer)):
            level = 2
        elif len(outer) == 1 and _name(outer[0]) not in taught and _UNSORTED.match(outer[0].name):
            return self._leave_out(outer, "its photos have no labels.")
        else:
            level = 1
        if level == 1:
            for folder in self._without_strays(outer):
                self._read_class(split, folder, None)
        else:
            self._read_groups(split, outer)
        self._dataset.read_as.append(f"{parent / ('*/CLASS' if level == 2 else 'CLASS')}/")

    def _read_groups(self, split: str, outer: list[Path]) -> None:
        for each in outer:
            self._leave_out(photo_files.photos_in(each), "it is in no class folder.")
            folders = self._folders(each)
            if len(set(splits_among(folder.name for folder in folders).values())) > 1:
                raise InputError(f"{each} has splits of its own.", "Give that folder itself.")
            own = "test" if mentions_test(each.name) else split_of(each.name) or split
            for folder in folders:
                self._read_class(own if split == "train" else split, folder, _name(each))

    def _read_class(self, split: str, folder: Path, group: str | None) -> None:
        label, files = _name(folder), list(photo_files.files_under(folder))
        if conventions.NO_LABEL.match(label) and not self._source.class_level:
            return self._leave_out([folder], f"its photos have no labels. {_AS_CLASSES}")
        depth = len(folder.parts)
        below = {path: path.parts[depth:-1] for path in files if is_photo(path.name)}
        if not below:
            return self._leave_out([folder], "it holds no photos in a known format.")
        self._leave_out([path for path in files if path not in below], NOT_A_PHOTO)
        splits = splits_among({name for names in below.values() for name in names})
        if set(splits.values()) - {"train", split} and not self._source.class_level:
            raise InputError(
                f"{folder} has splits of its own.",
                "Put the splits first, as in train/cat and test/cat, or give a CSV. "
                "To train on all of them, pass --class-level 1.",
            )
        masks = _masks(below)
        self._leave_out(sorted(set(masks.values())), _MASK)
        for path, names in below.items():
            own = group or next((name for name in names if not IMAGES.match(name)), "")
            if path not in masks:
                self._dataset.add(split, Labelled(path, label), own * self._source.group_by_folder)

    def _class_level(self, parent: Path, outer: list[Path], inner: list[Path]) -> int:
        """Folders that all hold the same subfolders may be folds, sites or patients."""
        names = Counter(f.name for f in inner if not (MASKS.match(f.name) or split_of(f.name)))
        shared = len(names) > 1 and names.total() >= 1.5 * len(names)
        unsplit = [folder.name for folder in outer if not split_of(folder.name)]
        grouped = self._source.group_by_folder
        divide = [_all_divide(each, grouped) for each in (unsplit, list(names))]
        if shared and divide[0] != divide[1]:
            return 2 if divide[0] else 1
        if shared:
            (first, _), (second, _) = names.most_common(2)
            raise InputError(
                f"The folders in {parent} hold the same subfolders, so it is unclear whether the "
                f"classes are {outer[0].name} and {outer[1].name}, or {first} and {second}.",
                "Pass --class-level 1 for the former, or --class-level 2 for the latter.",
            )
        if len(outer) > 1 and all(PARTS.match(folder.name) for folder in outer):
            raise InputError(
                f"{outer[0]} and {outer[1].name} seem to be parts of a data set, and not classes.",
                f"Give the table that has their labels. {_AS_CLASSES}",
            )
        return 1

    def _without_strays(self, folders: list[Path]) -> list[Path]:
        """Beside "bus" and "car", "train" is a class, but "test" is not."""
        splits = splits_among(folder.name for folder in folders)
        if self._source.class_level:
            return folders
        if len(set(splits.values())) > 1 and "train" in splits.values():
            raise InputError(
                f"The splits in {folders[0].parent} hold no class folders.",
                f"{layout_hint(folders[0].parent)} {_AS_CLASSES}",
            )
        # "valid" may be a class, and it does no harm to send it.
        strays = [
            f for f in folders if splits.get(f.name, "train") != "train" and f.name != "valid"
        ]
        self._leave_out(strays, f"it seems to be a split without labels. {_AS_CLASSES}")
        kept = [folder for folder in folders if folder not in strays]
        names = {folder.name for folder in kept}
        tests = {name for name in names if mentions_test(name) and " " not in name}
        for folder in kept:
            holds_others = len(names & {f.name for f in photo_files.folders(folder)}) > 1
            if holds_others or (folder.name in tests and tests != names):
                raise InputError(
                    f"It is unclear whether {folder} is a class, or holds test photos.",
                    "Name it test if it does. If it is a class, pass --class-level 1.",
                )
        return kept

    def _splits(self, folders: list[Path]) -> dict[Path, str]:
        """None, unless a folder that is named as one holds classes or a table."""
        names = splits_among((folder.name for folder in folders), hold_classes=True)
        splits = {folder: names[folder.name] for folder in folders if folder.name in names}
        filled = [folder for folder in splits if photo_files.folders(folder) or own_tables(folder)]
        if not filled:
            return {}
        others = (f for f in folders if f not in splits and next(photo_files.photos_under(f), None))
        if len({splits[folder] for folder in filled}) > 1 or not (other := next(others, None)):
            return splits
        if splits[filled[0]] != "train" or self._source.class_level:
            return {}
        raise InputError(
            f"It is unclear whether {filled[0]} is a split or, like {other.name}, a class.",
            "If it is a split, give that folder itself; if it is a class, pass --class-level 1.",
        )

    def _inside(self, split: Path) -> Path:
        """As in seg_train/seg_train/ and train/images/."""
        match self._folders(split):
            case [only] if not own_tables(split) and (
                only.name == split.name or (IMAGES.match(only.name) and photo_files.folders(only))
            ):
                return only
        return split

    def _folders(self, parent: Path, noted: bool = False) -> list[Path]:
        folders = photo_files.folders(parent)
        names = {folder.name for folder in folders}
        masks = [folder for folder in folders if _is_mask_of(folder.name, names)]
        if len(masks) < 2:  # "face_mask" may be a class beside "face"
            beside_images = any(map(IMAGES.match, names))
            masks = [folder for folder in folders if beside_images and MASKS.match(folder.name)]
        masks *= not self._source.class_level
        self._leave_out(masks * noted, f"{_MASK} {_AS_CLASSES}")
        return [folder for folder in folders if folder not in masks]

    def _leave_out(self, places: list[Path], reason: str) -> None:
        self._dataset.passed_over += ((place, reason) for place in places)


def layout_hint(source: Path) -> str:
    files = photo_files.files_in(source) if source.is_dir() else []
    tables = [path for path in files if path.suffix.lower() in (".csv", ".tsv")]
    tables.sort(key=lambda path: split_of(path.stem) != "train")
    return f"If the labels are in {tables[0]}, give that file." if tables else LAYOUT_HINT


def own_tables(folder: Path) -> list[Path]:
    return [path for path in photo_files.files_in(folder) if path.name in conventions.OWN_TABLES]


def _all_divide(names: list[str], are_groups_expected: bool) -> bool:
    """Whether they are named as folds, patients or sites are."""
    numbered = are_groups_expected and all(re.search(r"\d{3}", name) for name in names)
    return numbered or all(PARTS.match(name) or GROUPS.match(name) for name in names)


def _masks(below: dict[Path, tuple[str, ...]]) -> dict[Path, Path]:
    """Each mask among a class's photos, with the folder or file to name for it."""
    stems, masks = {path.stem for path in below}, {}
    for path, names in below.items():
        if depth := next((len(names) - n for n, name in enumerate(names) if MASKS.match(name)), 0):
            masks[path] = path.parents[depth - 1]
        elif _is_mask_of(path.stem, stems):
            masks[path] = path
    return masks if len(masks) < len(below) else {}


def _is_mask_of(name: str, others: set[str]) -> bool:
    end = conventions.MASK_SUFFIX.search(name)
    return end is not None and name[: end.start()] in others


def _name(folder: Path) -> str:
    """The same text, whichever system wrote the name."""
    return unicodedata.normalize("NFC", os.fsencode(folder.name).decode(errors="backslashreplace"))
