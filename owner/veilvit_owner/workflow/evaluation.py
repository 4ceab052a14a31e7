"""Scoring a served model on labelled photos, through the same path as any client's query."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from veilvit_client import Client, Prediction
from veilvit_owner.data.datasets import readable
from veilvit_owner.data.duplicates import survey
from veilvit_owner.data.listing import Labelled
from veilvit_owner.data.near_duplicates import find_near_duplicates
from veilvit_owner.data.photo_files import photo_bytes
from veilvit_owner.keystore.home import Home
from veilvit_owner.reporter import Reporter
from veilvit_shared.errors import InputError
from veilvit_shared.photos.reading import read_each


@dataclass(frozen=True)
class Evaluation:
    accuracy: float
    images: int
    unreadable: int
    uploaded: int  # photos that the model was trained or validated on, which flatter it
    accuracy_by_class: dict[str, float]
    version: int | None = None


class Answered(NamedTuple):
    photo: Labelled
    prediction: Prediction


def check_classes(photos: list[Labelled], classes: list[str]) -> None:
    if unknown := {photo.label for photo in photos} - set(classes):
        raise InputError(
            f"The model knows no class {min(unknown)!r}.",
            "Name the classes as in training, or leave that one out.",
        )


def answer(client: Client, photos: list[Labelled], reporter: Reporter) -> list[Answered]:
    check_classes(photos, client.invitation.classes)
    results = client.predict_many(read_each(photo_bytes, (photo.path for photo in photos)), top=1)
    answers = [Answered(*pair) for pair in readable(photos, results, "Evaluating", reporter)]
    if not answers:
        raise InputError("None of the photos can be read.", "Check the files.")
    return answers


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


def evaluate(
    client: Client, photos: list[Labelled], reporter: Reporter, uploaded: int = 0
) -> Evaluation:
    answers = answer(client, photos, reporter)
    seen = Counter(photo.label for photo, _ in answers)
    right = Counter(photo.label for photo, found in answers if found.label == photo.label)
    return Evaluation(
        accuracy=right.total() / seen.total(),
        images=seen.total(),
        unreadable=len(photos) - seen.total(),
        uploaded=uploaded,
        accuracy_by_class={label: right[label] / seen[label] for label in sorted(seen)},
        version=answers[-1].prediction.version,
    )
