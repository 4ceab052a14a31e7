"""From a folder of photos to new keys and an upload plan. Nothing here touches the server."""

import secrets
from collections import Counter

from veilvit_owner.checkpoints import fetch, find_checkpoint, network_spec
from veilvit_owner.datasets import Dataset
from veilvit_owner.keys import make_keys
from veilvit_owner.options import Options
from veilvit_owner.records import Keys, Plan, PlannedPhoto, spell_path
from veilvit_owner.reporter import Reporter
from veilvit_owner.survey import classes_of, contents_digest, divide, survey
from veilvit_shared.errors import InputError

_SHARD_BYTES = 8 * 2**20


def prepare(
    dataset: Dataset, options: Options, epochs: int | None, reporter: Reporter
) -> tuple[Keys, Plan]:
    checkpoint = find_checkpoint(options.backbone)
    fetch(checkpoint)  # a backbone that can't be had must fail before it is tied to keys
    tiling = options.tiling()
    for path in dataset.passed_over:
        reporter.warn(f"Left out {path}: it is in no class or split.")
    listed_train, listed_validation = dataset.for_training()
    readable = survey(listed_train + listed_validation, tiling.image_size, reporter)
    validation_paths = {photo.path for photo in listed_validation}
    train = [photo for photo in readable if photo.path not in validation_paths]
    validation = [photo for photo in readable if photo.path in validation_paths]
    classes = classes_of(train, dataset.root)
    if untaught := {photo.label for photo in listed_train + validation} - set(classes):
        raise InputError(
            f"Class {min(untaught)!r} has no usable training photos.",
            "Add some, or remove its folder.",
        )
    splits = divide(train, validation)
    sizes = Counter(photo.label for photo in splits["train"])
    reporter.note(
        f"{len(classes)} classes, {len(splits['train'])} training photos "
        f"({min(sizes.values())} to {max(sizes.values())} a class) "
        f"and {len(splits['validation'])} for validation."
    )

    secrets.SystemRandom().shuffle(classes)
    model_key, cipher = make_keys(tiling, options.fixed_blocks, options.fixed_pixels)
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
    numbers = {label: number for number, label in enumerate(classes)}
    per_shard = _SHARD_BYTES // (tiling.tiles * tiling.values)
    shards = {}
    for split, photos in splits.items():
        planned = [
            PlannedPhoto(
                path=spell_path(photo.path.relative_to(dataset.root)),
                sha256=photo.sha256,
                label=numbers[photo.label],
            )
            for photo in photos
        ]
        shards[split] = [planned[i : i + per_shard] for i in range(0, len(planned), per_shard)]
    root = spell_path(dataset.root.resolve())
    return keys, Plan(root=root, contents=contents_digest(dataset), epochs=epochs, shards=shards)
