"""Choosing which photos are sent, and for which split, and naming what is wrong with them."""

import random
import secrets
from collections import Counter, defaultdict
from collections.abc import Container, Mapping
from pathlib import Path

from veilvit_owner.data import duplicates
from veilvit_owner.data.conventions import plain_spelling
from veilvit_owner.data.duplicates import Repeats, Surveyed, find_repeats, survey
from veilvit_owner.data.listing import Dataset
from veilvit_owner.reporter import Reporter
from veilvit_shared.cipher.tiling import Tiling
from veilvit_shared.errors import InputError
from veilvit_shared.protocol.messages import Split

Selection = dict[Split, list[Surveyed]]

_VALIDATION_SHARE = 0.1
_MAX_VALIDATION_PHOTOS = 5000
_TINY_CLASS = 10
_LOPSIDED = 10


def select(
    dataset: Dataset, classes: list[str], tiling: Tiling, thinned: bool, reporter: Reporter
) -> Selection:
    """`thinned` leaves near-duplicates out."""
    found = {
        split: survey(dataset.splits.get(split, []), reporter, tiling)
        for split in ("train", "validation", "test")
    }
    copies = find_repeats([p for each in found.values() for p in each], reporter, only_copies=True)
    _report_copies(found, copies, reporter)
    train, validation = found["train"], found["validation"]
    if thinned:
        kept = set(duplicates.without_near_duplicates(train + validation, [], reporter))
        train, validation = ([p for p in each if p in kept] for each in (train, validation))
    if untaught := set(classes) - {photo.label for photo in train}:
        raise InputError(
            f"Class {min(untaught)!r} is left with no training photos.",
            "Add some, or remove that class.",
        )
    selection = divide(train, validation, copies, groups=dataset.groups)
    if not selection["validation"]:
        raise InputError(
            f"There are too few different {'groups' if dataset.groups else 'photos'} to hold any "
            "out for validation.",
            "Add more: ten or more a class is a sensible least."
            + " To ignore a table's groups, pass --group-column none." * bool(dataset.groups),
        )
    _report_classes(selection, {photo.label for photo in found["test"]}, reporter)
    return selection


def divide(
    train: list[Surveyed],
    validation: list[Surveyed],
    copies: Repeats,
    validated_classes: Container[str] = (),
    source: random.Random | None = None,
    share: float = _VALIDATION_SHARE,
    groups: Mapping[Path, str] | None = None,
) -> Selection:
    """Both splits in secret order. With no validation, part of each class is held out.

    That is at least one photo, unless the class is among the `validated_classes`.
    A photo stays on the side of its copies and its group, or it would flatter the accuracy.
    """
    source = source or secrets.SystemRandom()
    train = source.sample(train, len(train))
    if train and not validation:
        share = min(share, _MAX_VALIDATION_PHOTOS / len(train))
        left = Counter(photo.label for photo in train)
        room = {
            label: min(max(label not in validated_classes, round(share * n)), n - 1)
            for label, n in left.items()
        }
        disputed = {first for copy, first in copies.items() if copy.label != first.label}
        validation, validated = [], set[str]()
        for group in sorted(_inseparable(train, copies, groups or {}), key=len):
            counts = Counter(photo.label for photo in group)
            wanted = {c: min(room[c], count) for c, count in counts.items() if room[c] > 0}
            worth_it = wanted.keys() - validated or 2 * sum(wanted.values()) >= len(group)
            if worth_it and disputed.isdisjoint(group) and all(counts[c] < left[c] for c in counts):
                validation += group
                validated.update(counts)
                left.subtract(counts)
                room |= {label: room[label] - count for label, count in counts.items()}
        held_out = set(validation)
        train = [photo for photo in train if photo not in held_out]
    return {"train": train, "validation": source.sample(validation, len(validation))}


def _inseparable(
    photos: list[Surveyed], copies: Repeats, groups: Mapping[Path, str]
) -> list[list[Surveyed]]:
    from scipy.cluster.hierarchy import DisjointSet  # late, so that every command starts sooner

    joined, first_with = DisjointSet(range(len(photos))), dict[object, int]()
    for number, photo in enumerate(photos):
        for bond in (copies.get(photo, photo), groups.get(photo.path, photo)):
            joined.merge(first_with.setdefault(bond, number), number)
    return [[photos[number] for number in sorted(each)] for each in joined.subsets()]


def _report_copies(found: dict[str, list[Surveyed]], copies: Repeats, reporter: Reporter) -> None:
    split_of = {photo: split for split, photos in found.items() for photo in photos}
    reporter.warn_of_each(
        f"Duplicate across splits, which flatters accuracy: {copy.path} ({split_of[copy]}) "
        f"and {first.path} ({split_of[first]})"
        for copy, first in copies.items()
        if split_of[copy] != split_of[first]
    )
    reporter.warn_of_each(
        f"One photo in two classes: {copy.path} ({copy.label}) and {first.path} ({first.label})"
        for copy, first in copies.items()
        if copy.label != first.label
    )


def _report_classes(selection: Selection, tested: set[str], reporter: Reporter) -> None:
    sizes = Counter(photo.label for photo in selection["train"])
    (largest, most), *_, (smallest, fewest) = sizes.most_common()
    reporter.note(
        f"{len(sizes)} classes, {sizes.total()} training photos ({fewest} to {most} a class) "
        f"and {len(selection['validation'])} for validation."
    )
    if tiny := sorted(label for label, size in sizes.items() if size < _TINY_CLASS):
        reporter.warn(
            f"Tiny classes, with under {_TINY_CLASS} training photos, are learned poorly: "
            f"{', '.join(tiny[:3])}{f' and {len(tiny) - 3} more' * (len(tiny) > 3)}."
        )
    if most >= _LOPSIDED * fewest:
        reporter.warn(
            f"The classes are lopsided: {largest!r} has {most} training photos and {smallest!r} "
            f"has {fewest}, so the model will lean to the large ones."
        )
    spellings = defaultdict(list)
    for label in sorted(sizes):
        spellings[plain_spelling(label)].append(repr(label))
    reporter.warn_of_each(
        f"{' and '.join(alike)} differ only in case or spacing, and stay separate classes."
        for alike in spellings.values()
        if len(alike) > 1
    )
    untaught = sorted(tested - set(sizes))
    reporter.warn_of_each([f"Class {label!r} has only test photos." for label in untaught])
