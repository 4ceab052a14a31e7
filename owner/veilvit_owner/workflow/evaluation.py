"""Scoring a served model on labelled photos, through the same path as any client's query."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from veilvit_client import Client, Prediction
from veilvit_owner.data.datasets import Photos, readable
from veilvit_owner.data.duplicates import survey
from veilvit_owner.data.listing import Dataset, Labelled
from veilvit_owner.data.near_duplicates import find_near_duplicates
from veilvit_owner.data.photo_files import photo_bytes
from veilvit_owner.keystore.home import Home
from veilvit_owner.keystore.plan import parse_path, spell_path
from veilvit_owner.reporter import Reporter
from veilvit_owner.workflow.metrics import Figures, figures
from veilvit_owner.workflow.owned import OwnedModel
from veilvit_owner.workflow.planning import as_labelled
from veilvit_shared.errors import InputError, PhotoError
from veilvit_shared.photos.reading import read_each


@dataclass(frozen=True)
class Evaluation:
    accuracy: float  # of the top class, whether or not a photo is familiar
    images: int
    unreadable: int
    uploaded: int  # photos that the model was trained or validated on, which flatter it
    accuracy_by_class: dict[str, float]  # the recall
    version: int | None
    unfamiliar_share: float | None  # None if the version can't tell
    figures: Figures


class Answered(NamedTuple):
    photo: Labelled
    label: str  # the top class, even if the photo is unfamiliar
    confidence: float
    in_its_own_label: float  # the confidence
    familiar: bool | None


class Answers(NamedTuple):
    answered: list[Answered]
    left_out: list[tuple[Labelled, PhotoError]]
    evaluation: Evaluation


class Tested(NamedTuple):
    dataset: Dataset  # photos from memory last only as long as this
    photos: list[Labelled]
    are_validation: bool = False  # the model's own
    uploaded: int = 0


def photos_to_test(owned: OwnedModel, source: Photos | None) -> Tested:
    """Of the model's own photos, the test split or else those held out for validation."""
    keys, plan = owned.home.keys(owned.name), owned.home.plan(owned.name)
    own = parse_path(plan.source)
    if source is None and not own.exists():
        raise InputError(f"The model's photos are no longer in {own}.", "Give their place.")
    dataset = owned.read(own if source is None else source)
    owned.reporter.note(str(dataset))
    photos = dataset.for_testing()
    if spell_path(dataset.source) == plan.source:  # `train` has warned of any other class
        photos = [photo for photo in dataset.splits.get("test", []) if photo.label in keys.classes]
    if not photos:
        photos = as_labelled(photo for photo in plan.stated if photo.split == "validation")
        owned.reporter.warn(
            f"There is no test split, so the {len(photos)} validation photos are used. They also "
            "chose the epoch and set the confidence, so expect less on new ones."
        )
        return Tested(dataset, photos, True, len(photos))
    if uploaded := count_uploaded(photos, owned.home, owned.name):
        owned.reporter.warn(
            f"{uploaded} of these {len(photos)} photos were uploaded for training or "
            "validation, or are copies of such photos, so expect less on new ones."
        )
    return Tested(dataset, photos, False, uploaded)


def check_classes(photos: list[Labelled], classes: list[str]) -> None:
    if unknown := {photo.label for photo in photos} - set(classes):
        raise InputError(
            f"The model knows no class {min(unknown)!r}.",
            "Name the classes as in training, or leave that one out.",
        )


def answer(
    client: Client, photos: list[Labelled], reporter: Reporter, uploaded: int = 0
) -> Answers:
    check_classes(photos, classes := client.invitation.classes)
    contents = read_each(photo_bytes, (photo.path for photo in photos))
    numbers, left_out = {label: number for number, label in enumerate(classes)}, []

    def results() -> Iterator[Prediction | PhotoError]:
        for photo, result in zip(
            photos, client.predict_many(contents, top=len(classes)), strict=True
        ):
            if isinstance(result, PhotoError):
                left_out.append((photo, result))
            yield result

    answered: list[Answered] = []
    confidences, version = np.zeros((len(photos), len(classes)), np.float32), None
    for photo, found in readable(photos, results(), "Evaluating", reporter):
        row, version = confidences[len(answered)], found.version
        row[[numbers[score.label] for score in found.top]] = [s.confidence for s in found.top]
        own = float(row[numbers[photo.label]])
        answered.append(Answered(photo, found.top[0].label, found.confidence, own, found.familiar))
    if not answered:
        raise InputError("None of the photos can be read.", "Check the files.")
    labels = np.array([numbers[each.photo.label] for each in answered])
    measured = figures(labels, confidences[: len(answered)], classes)
    flags = [each.familiar for each in answered]
    evaluation = Evaluation(
        accuracy=measured.accuracy.value,
        images=len(answered),
        unreadable=len(left_out),
        uploaded=uploaded,
        accuracy_by_class={n: c.recall.value for n, c in measured.by_class.items() if c.recall},
        version=version,
        unfamiliar_share=None if None in flags else flags.count(False) / len(flags),
        figures=measured,
    )
    return Answers(answered, left_out, evaluation)


def count_uploaded(photos: list[Labelled], home: Home, name: str) -> int:
    """How many are photos that the model was sent, or copies of them."""
    sent, prints = {photo.sha256 for photo in home.plan(name).photos}, home.fingerprints(name)
    found = survey(photos, _Quiet(), home.keys(name).cipher.tiling)
    known = [prints[digest] for digest in sent & prints.keys()]
    copies = find_near_duplicates(known + [p.fingerprint for p in found], only_copies=True)
    numbered = enumerate(found, len(known))
    return sum(p.sha256 in sent or copies.get(n, n) < len(known) for n, p in numbered)


class _Quiet(Reporter):
    def warn(self, text: str) -> None:
        """`answer` names the photos that can't be read."""
