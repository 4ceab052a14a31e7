"""Planning which photo goes into which shard, at first and when more are added."""

from collections.abc import Callable, Iterable
from pathlib import Path

from veilvit_owner.data.datasets import Dataset, Labelled, contents_digest, root_of
from veilvit_owner.data.duplicates import Surveyed, find_repeats, survey, without_near_duplicates
from veilvit_owner.data.photo_files import file_digest
from veilvit_owner.data.splits import divide
from veilvit_owner.keystore.records import Keys, Plan, PlannedPhoto, parse_path, spell_path
from veilvit_owner.reporter import Reporter
from veilvit_owner.workflow.evaluation import check_classes
from veilvit_shared.errors import InputError

SHARD_BYTES = 8 * 2**20  # small enough to be quick to send again


def plan_shards(
    photos: list[Surveyed], recorded_path: Callable[[Path], Path], keys: Keys
) -> list[list[PlannedPhoto]]:
    planned = [
        PlannedPhoto(path=spell_path(recorded_path(photo.path)), sha256=photo.sha256, label=label)
        for photo, label in zip(photos, keys.labels(p.label for p in photos), strict=True)
    ]
    per_shard = SHARD_BYTES // (keys.network.tiles * keys.network.values)
    return [planned[start : start + per_shard] for start in range(0, len(planned), per_shard)]


def as_labelled(photos: Iterable[PlannedPhoto], plan: Plan, keys: Keys) -> list[Labelled]:
    root = root_of(parse_path(plan.source))
    return [Labelled(root / parse_path(each.path), keys.classes[each.label]) for each in photos]


def extend(plan: Plan, keys: Keys, dataset: Dataset, thinned: bool, reporter: Reporter) -> Plan:
    """The plan with new shards for whichever photos it lacks."""
    dataset.report_passed_over(reporter)
    listed_train, listed_validation = dataset.for_training()
    check_classes(listed_train + listed_validation, keys.classes)
    labels = {photo.sha256: keys.classes[photo.label] for photo in plan.photos}
    surveyed = survey(listed_train + listed_validation, reporter)
    known = [photo for photo in surveyed if photo.sha256 in labels]
    new = [photo for photo in surveyed if photo.sha256 not in labels]
    reporter.warn_of_each(
        f"{photo.path} stays in class {labels[photo.sha256]!r}, as it was sent. "
        "To relabel it, train under a new name."
        for photo in known
        if photo.label != labels[photo.sha256]
    )
    earlier = _sent_earlier(plan, keys, known, thinned, reporter) if new else []
    if thinned:
        new = without_near_duplicates(new, earlier, reporter)
    copies = find_repeats(earlier + new, reporter, only_copies=True)
    # It could land in the other split, and flatter the validation accuracy.
    again = {p: copies[p] for p in new if p in copies and copies[p].sha256 in labels}
    reporter.warn_of_each(f"Left out {p.path}: a copy of {q.path}" for p, q in again.items())
    new = [photo for photo in new if photo not in again]
    reporter.note(f"New photos: {len(new)}. Sent already: {len(known)}.")
    held_out = {photo.path for photo in listed_validation}
    train = [photo for photo in new if photo.path not in held_out]
    selection = divide(train, [photo for photo in new if photo.path in held_out], copies, least=0)
    shards = {
        split: plan.shards[split] + plan_shards(photos, Path.absolute, keys)
        for split, photos in selection.items()
    }
    contents = sorted({*plan.contents, contents_digest(dataset)})
    return plan.model_copy(update={"shards": shards, "contents": contents})


def _sent_earlier(
    plan: Plan, keys: Keys, known: list[Surveyed], all_needed: bool, reporter: Reporter
) -> list[Surveyed]:
    root, at_hand = root_of(parse_path(plan.source)), {photo.sha256 for photo in known}
    others = []
    for photo in plan.photos:
        path = root / parse_path(photo.path)
        if photo.sha256 in at_hand:
            continue
        if file_digest(path) == photo.sha256:
            others.append(Labelled(path, keys.classes[photo.label]))
        elif all_needed:
            raise InputError(
                f"{path} was sent earlier and has changed or gone, so the new photos can't be "
                "checked for near-duplicates of it.",
                "Put it back or among the new photos, or pass --keep-near-duplicates.",
            )
    return known + survey(others, reporter)
