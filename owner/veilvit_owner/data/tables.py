"""From the rows of a table to labelled photos."""

import re
from collections import Counter
from pathlib import Path

from veilvit_owner.data.columns import Columns, cell, choose_columns
from veilvit_owner.data.conventions import NO_LABEL, plain_spelling, split_of, splits_among
from veilvit_owner.data.label_files import Table
from veilvit_owner.data.listing import Dataset, DataSource, Labelled
from veilvit_owner.data.locating import Locator
from veilvit_shared.errors import InputError
from veilvit_shared.photos.finding import has_photo_suffix, is_clutter

_ONE_LABEL = "A photo takes one label, so keep one, or give each combination a name of its own."


def read_rows(
    dataset: Dataset, table: Table, source: DataSource, root: Path, default_split: str = "train"
) -> None:
    """Its paths start from `root`, unless the `source` names another folder."""
    locator = Locator(Path(source.images) if source.images else root)
    table, columns = choose_columns(table, source, locator)
    seen: dict[Path, tuple[int, str, str]] = {}
    lines: dict[str, str] = {}  # where each label is first given
    folders: set[Path] = set()
    for line, cells in table.rows():
        place = f"{table.place}, {table.row_is} {line}"
        name, labels = cell(cells, columns.file), columns.labels_in(cells)
        if is_clutter(name.replace("\\", "/").rpartition("/")[2]):
            continue
        if len(labels) > 1:
            raise InputError(f"{place}, is in both {labels[0]!r} and {labels[1]!r}.", _ONE_LABEL)
        if NO_LABEL.match(label := "".join(labels)) or label == "[]":
            reason = f"{label!r} stands for no label." if label else "it names no label."
            dataset.passed_over.append((place, reason))
            continue
        found = locator.find(name)
        if not (found or has_photo_suffix(name)):
            dataset.passed_over.append((place, "it names no photo in a known format."))
            continue
        if (split := columns.split_in(cells, default_split)) is None:
            raise InputError(
                f"{place}: {cell(cells, columns.split)!r} is no split.",
                "Write train, val or test, or pass another --split-column, or none.",
            )
        path = _only(found, split, locator.root, place) if found else locator.as_written(name)
        first_line, *first = seen.setdefault(path, (line, label, split))
        if first_line == line:
            group = plain_spelling(cell(cells, columns.group))
            group = str(path.parent) if source.group_by_folder else group
            dataset.add(split, Labelled(path, label), "" if NO_LABEL.match(group) else group)
            lines.setdefault(label, place)
            folders.update(each.parent for each in found[:1] if len(folders) < 2)
        elif first != [label, split]:
            raise InputError(
                f"{place}, gives {path} another label or split than {table.row_is} {first_line}.",
                "Keep one of the two.",
            )
    if seen and not folders:
        raise InputError(
            f"None of the files that {table.place} lists is there, such as {next(iter(seen))}.",
            "Name the folder that its paths start from with --images.",
        )
    _check_single_labels(dataset, lines, columns, bool(source.label_column))
    where = f" in {folders.pop()}" if len(folders) == 1 and not dataset.held else ""
    dataset.read_as.append(f"{table.place}, with {columns}".replace(", labels", f"{where}, labels"))
    if columns.split is None and source.split_column is None and default_split == "train":
        _split_by_folder(dataset, locator.root)


def _only(found: list[Path], split: str, root: Path, place: str) -> Path:
    """Ids may repeat in train/ and test/."""
    if len(found) > 1:
        own = [path for path in found if split in map(split_of, _folders_of(path, root))]
        if len(own) != 1:
            raise InputError(
                f"{place}, could mean {found[0]} or {found[1]}.",
                "Name the photos' folder with --images, or write whole file names.",
            )
        return own[0]
    return found[0]


def _folders_of(path: Path, root: Path) -> tuple[str, ...]:
    """Those below `root`."""
    whole, start = path.absolute(), root.absolute()
    return whole.parts[len(start.parts) : -1] if whole.is_relative_to(start) else ()


def _split_by_folder(dataset: Dataset, root: Path) -> None:
    """A table without a column of splits may still list both train/ and test/."""
    photos = dataset.splits.get("train", [])
    folders = [[f for f in _folders_of(p.path, root) if f != p.label] for p in photos]
    named = splits_among({name for each in folders for name in each}, hold_classes=True)
    splits = [next((named[name] for name in each if name in named), "train") for each in folders]
    if len(set(splits)) > 1:
        del dataset.splits["train"]
        for split, photo in zip(splits, photos, strict=True):
            dataset.add(split, photo)
        dataset.read_as[-1] += "; splits from the files' folders"


def _check_single_labels(
    dataset: Dataset, lines: dict[str, str], columns: Columns, column_was_named: bool
) -> None:
    tags = columns.titles[columns.labels[0]].lower() == "tags"
    uses = Counter(part for label in lines for part in _parts(label))
    for label, place in lines.items():
        parts, listed = _parts(label), re.match(r'\[.*,.*\]$|\{"choices"', label)
        # Names share words, as "apple scab" and "apple rust" do, but seldom across a separator.
        separated = tags or re.search("[;|]", label) or label.replace(" ", "").isdecimal()
        shared = any(uses[part] > 1 if separated else part in lines for part in parts)
        doubtful = parts <= lines.keys() or (shared and (separated or "," in label))
        if listed or (len(parts) > 1 and doubtful):
            doubt = f"{place}: {label!r} looks like several labels."
            if listed or not column_was_named:
                hint = " If it is one label, name its column with --label-column." * (not listed)
                raise InputError(doubt, _ONE_LABEL + hint)
            dataset.doubts.append(f"{doubt} It is taken as one class.")


def _parts(label: str) -> set[str]:
    parts = re.split("[,;|+/&]| and ", label)
    return {part.strip() for part in (parts if len(parts) > 1 else label.split())} - {""}
