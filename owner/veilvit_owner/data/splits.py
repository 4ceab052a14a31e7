"""Choosing which photos are sent, and for which split, and naming what is wrong with them."""

import random
import secrets
from collections import Counter, defaultdict

from veilvit_owner.data import duplicates
from veilvit_owner.data.datasets import Dataset
from veilvit_owner.data.duplicates import Repeats, Surveyed, find_repeats, survey
from veilvit_owner.reporter import Reporter
from veilvit_shared.errors import InputError
from veilvit_shared.protocol.messages import Split

Selection = dict[Split, list[Surveyed]]

_VALIDATION_SHARE = 0.1
_MAX_VALIDATION_PHOTOS = 5000
_TINY_CLASS = 10
_LOPSIDED = 10


def select(dataset: Dataset, classes: list[str], thinned: bool, reporter: Reporter) -> Selection:
    """`thinned` leaves near-duplicates out."""
    dataset.report_passed_over(reporter)
    found = {
        split: survey(dataset.splits.get(split, []), reporter)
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
    selection = divide(train, validation, copies)
    if not selection["validation"]:
        raise InputError(
            "There are too few different photos to hold any out for validation.",
            "Add more: ten or more a class is a sensible least.",
        )
    _report_classes(selection, {photo.label for photo in found["test"]}, reporter)
    return selection


def divide(
    train: list[Surveyed],
    validation: list[Surveyed],
    copies: Repeats,
    least: int = 1,
    source: random.Random | None = None,
    share: float = _VALIDATION_SHARE,
) -> Selection:
    """Both splits in secret order. With no validation, part of each class is held out.

    A photo and its copies stay on one side, or they would flatter the validation accuracy.
    """
    source = source or secrets.SystemRandom()
    train = source.sample(train, len(train))
    if train and not validation:
        share = min(share, _MAX_VALIDATION_PHOTOS / len(train))
        sizes = Counter(photo.label for photo in train)
        room = {label: min(max(least, round(share * n)), n - 1) for label, n in sizes.items()}
        groups = defaultdict(list)
        for photo in train:
            groups[copies.get(photo, photo)].append(photo)
        validation = []
        for group in sorted(groups.values(), key=len):
            label = group[0].label
            one_class = {photo.label for photo in group} == {label}
            if one_class and room[label] > 0 and len(group) < sizes[label]:
                validation += group
                room[label] -= len(group)
                sizes[label] -= len(group)
        held_out = set(validation)
        train = [photo for photo in train if photo not in held_out]
    return {"train": train, "validation": source.sample(validation, len(validation))}


def plain_spelling(label: str) -> str:
    return " ".join(label.casefold().split())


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
