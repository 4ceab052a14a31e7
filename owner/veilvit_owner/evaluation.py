"""Scoring a served model on labelled photos, through the same path as any client's query."""

from collections import Counter
from dataclasses import dataclass

from veilvit_client import Client
from veilvit_owner.datasets import Labelled
from veilvit_owner.reporter import Reporter
from veilvit_shared.errors import InputError, PhotoError


@dataclass(frozen=True)
class Evaluation:
    accuracy: float
    images: int
    unreadable: int
    accuracy_by_class: dict[str, float]


def evaluate(client: Client, photos: list[Labelled], reporter: Reporter) -> Evaluation:
    if unknown := {photo.label for photo in photos} - set(client.invitation.classes):
        raise InputError(
            f"The model knows no class {min(unknown)!r}.",
            "Name the folders as in training, or move that folder away.",
        )
    seen, right = Counter[str](), Counter[str]()
    results = client.predict_many(photo.path for photo in photos)
    for done, (photo, result) in enumerate(zip(photos, results, strict=True), 1):
        if isinstance(result, PhotoError):
            reporter.warn(f"Left out {photo.path}: {result.message}")
        else:
            seen[photo.label] += 1
            right[photo.label] += result.label == photo.label
        reporter.progress("Evaluating", done / len(photos))
    if not seen:
        raise InputError("None of the photos can be read.", "Check the files.")
    return Evaluation(
        accuracy=right.total() / seen.total(),
        images=seen.total(),
        unreadable=len(photos) - seen.total(),
        accuracy_by_class={label: right[label] / seen[label] for label in sorted(seen)},
    )
