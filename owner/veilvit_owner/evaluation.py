"""Scoring a served model on labelled photos, through the same path as any client's query."""

from collections import Counter
from dataclasses import dataclass

from veilvit_client import Client
from veilvit_owner.datasets import Labelled, file_digest, readable
from veilvit_owner.records import Plan
from veilvit_owner.reporter import Reporter
from veilvit_shared.errors import InputError


@dataclass(frozen=True)
class Evaluation:
    accuracy: float
    images: int
    unreadable: int
    uploaded: int  # photos that the model was trained or validated on, which flatter it
    accuracy_by_class: dict[str, float]


def check_classes(photos: list[Labelled], classes: list[str]) -> None:
    if unknown := {photo.label for photo in photos} - set(classes):
        raise InputError(
            f"The model knows no class {min(unknown)!r}.",
            "Name the folders as in training, or move that folder away.",
        )


def evaluate(client: Client, photos: list[Labelled], plan: Plan, reporter: Reporter) -> Evaluation:
    check_classes(photos, client.invitation.classes)
    sent = {photo.sha256 for shards in plan.shards.values() for shard in shards for photo in shard}
    if uploaded := sum(file_digest(photo.path) in sent for photo in photos):
        reporter.warn(
            f"{uploaded} of these {len(photos)} photos were uploaded for training or validation, "
            "so expect less on new ones."
        )
    seen, right = Counter[str](), Counter[str]()
    results = client.predict_many(photo.path for photo in photos)
    for photo, prediction in readable(photos, results, "Evaluating", reporter):
        seen[photo.label] += 1
        right[photo.label] += prediction.label == photo.label
    if not seen:
        raise InputError("None of the photos can be read.", "Check the files.")
    return Evaluation(
        accuracy=right.total() / seen.total(),
        images=seen.total(),
        unreadable=len(photos) - seen.total(),
        uploaded=uploaded,
        accuracy_by_class={label: right[label] / seen[label] for label in sorted(seen)},
    )
