"""What is given as a data set, and what is found in it."""

from collections import defaultdict
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from veilvit_owner.reporter import Reporter
from veilvit_shared.errors import InputError

LAYOUT_HINT = (
    "Give a folder or zip with a folder for each class, such as photos/cat/ and photos/dog/, "
    "or a CSV of file and label."
)
_PURPOSES = {"train": "training", "validation": "validation", "test": "testing (never uploaded)"}


@dataclass(frozen=True)
class DataSource:
    """`photos` with what settles how they are read. Each field is the flag of that name."""

    photos: Any
    file_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None  # or "none"
    group_column: str | None = None  # or "none"
    images: str | Path | None = None  # the folder that a table's paths start from
    class_level: int | None = None  # 1 for CLASS/…, and 2 for GROUP/CLASS/…
    group_by_folder: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        """Those that were given, in a form that can be stored."""
        given = {each.name: getattr(self, each.name) for each in fields(self)[1:]}
        given["images"] = self.images and str(Path(self.images).absolute())
        return {name: value for name, value in given.items() if value}


class Labelled(NamedTuple):
    path: Path
    label: str


@dataclass
class Dataset:
    source: Path
    settings: dict[str, Any] = field(default_factory=dict)
    splits: dict[str, list[Labelled]] = field(default_factory=dict)  # a flat folder is all "train"
    groups: dict[Path, str] = field(default_factory=dict)  # such as each photo's patient
    passed_over: list[tuple[Path | str, str]] = field(default_factory=list)  # with the reason
    doubts: list[str] = field(default_factory=list)
    read_as: list[str] = field(default_factory=list)  # where the labels and the splits came from
    held: object = None  # keeps photos in memory readable while the data set lives

    def add(self, split: str, photo: Labelled, group: str = "") -> None:
        self.splits.setdefault(split, []).append(photo)
        if group:
            self.groups[photo.path] = group

    def report(self, reporter: Reporter) -> None:
        by_reason = defaultdict(list)
        for place, reason in self.passed_over:
            by_reason[reason].append(place)
        for reason, places in by_reason.items():
            reporter.warn_of_each(f"Left out {place}: {reason}" for place in places)
        reporter.warn_of_each(self.doubts)

    def __str__(self) -> str:
        """How it was read."""
        names = sorted({photo.label for photos in self.splits.values() for photo in photos})
        shown = ", ".join([*names[:5], *["…"] * (len(names) > 5)])
        counts = [
            f"{len(self.splits[s]):,} for {_PURPOSES[s]}" for s in _PURPOSES if s in self.splits
        ]
        text = f"Read {'; '.join(self.read_as)}. Classes: {len(names)} ({shown}). "
        text += f"Photos: {', '.join(counts)}."
        if self.groups:
            text += (
                f" Groups: {len(set(self.groups.values())):,}, each kept on one side of a split."
            )
        return text

    def for_training(self) -> tuple[list[Labelled], list[Labelled]]:
        """Training photos, and validation photos where the folder has its own."""
        if "train" not in self.splits:
            raise InputError(f"{self.source} has no training photos.", LAYOUT_HINT)
        return self.splits["train"], self.splits.get("validation", [])

    def for_testing(self) -> list[Labelled]:
        return next(self.splits[s] for s in ("test", "validation", "train") if s in self.splits)
