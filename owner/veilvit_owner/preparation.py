"""From a folder of photos to new keys and an upload plan. Nothing here touches the server."""

import secrets
from collections import Counter
from pathlib import Path

from veilvit_owner.checkpoints import fetch, find_checkpoint, network_spec
from veilvit_owner.datasets import Dataset, Labelled, classes_of, contents_digest
from veilvit_owner.estimate import estimate_cost
from veilvit_owner.keys import make_keys
from veilvit_owner.options import Options
from veilvit_owner.records import Keys, Plan, PlannedPhoto, spell_path
from veilvit_owner.reporter import Reporter
from veilvit_owner.sampling import typical_side
from veilvit_owner.survey import Surveyed, divide, survey, without_near_duplicates
from veilvit_shared.errors import InputError
from veilvit_shared.messages import Split

_SHARD_BYTES = 8 * 2**20


def prepare(
    dataset: Dataset,
    options: Options,
    epochs: int | None,
    server: str,
    secret: str | None,
    reporter: Reporter,
) -> tuple[Keys, Plan]:
    checkpoint = find_checkpoint(options.backbone)
    fetch(checkpoint)  # a backbone that can't be had must fail before it is tied to keys
    listed_train, listed_validation = dataset.for_training()
    classes = classes_of(listed_train + listed_validation, dataset.root)
    splits = _choose_photos(dataset, classes, options, reporter)
    tiling = options.tiling(typical_side(listed_train + listed_validation))
    model_key, cipher = make_keys(tiling, options.fixed_blocks, options.fixed_pixels, secret)
    if options.scheme == "mosaic":
        train = sorted(Labelled(photo.path, photo.label) for photo in splits["train"])
        reporter.warn(str(estimate_cost(train, options.backbone, cipher, reporter)))
    secrets.SystemRandom().shuffle(classes)
    keys = Keys(
        key_id=secrets.token_hex(16),
        backbone=checkpoint.name,
        normalisation=checkpoint.normalisation,
        network=network_spec(options.backbone, tiling, len(classes)),
        fixed_blocks=options.fixed_blocks,
        fixed_pixels=options.fixed_pixels,
        model_key=model_key,
        cipher=cipher,
        classes=classes,
    )
    return keys, Plan(
        server=server,
        root=spell_path(dataset.root.resolve()),
        contents=contents_digest(dataset),
        keep_near_duplicates=options.keep_near_duplicates,
        epochs=epochs,
        shards={split: _shards(photos, dataset.root, keys) for split, photos in splits.items()},
    )


def _choose_photos(
    dataset: Dataset, classes: list[str], options: Options, reporter: Reporter
) -> dict[Split, list[Surveyed]]:
    dataset.report_passed_over(reporter)
    listed_train, listed_validation = dataset.for_training()
    photos = survey(listed_train + listed_validation, reporter)
    if photos and options.scheme == "mosaic" and not options.keep_near_duplicates:
        photos = without_near_duplicates(photos, reporter)
    validation_paths = {photo.path for photo in listed_validation}
    train = [photo for photo in photos if photo.path not in validation_paths]
    if untaught := set(classes) - {photo.label for photo in train}:
        raise InputError(
            f"Class {min(untaught)!r} is left with no training photos.",
            "Add some, or remove its folder.",
        )
    splits = divide(train, [photo for photo in photos if photo.path in validation_paths])
    sizes = Counter(photo.label for photo in splits["train"]).values()
    reporter.note(
        f"{len(classes)} classes, {sum(sizes)} training photos ({min(sizes)} to {max(sizes)} "
        f"a class) and {len(splits['validation'])} for validation."
    )
    return splits


def _shards(photos: list[Surveyed], root: Path, keys: Keys) -> list[list[PlannedPhoto]]:
    numbers = {label: number for number, label in enumerate(keys.classes)}
    planned = [
        PlannedPhoto(
            path=spell_path(photo.path.relative_to(root)),
            sha256=photo.sha256,
            label=numbers[photo.label],
        )
        for photo in photos
    ]
    per_shard = _SHARD_BYTES // (keys.network.tiles * keys.network.values)
    return [planned[start : start + per_shard] for start in range(0, len(planned), per_shard)]
