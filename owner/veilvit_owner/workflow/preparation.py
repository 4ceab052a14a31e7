"""From labelled photos to new keys and an upload plan. Nothing here touches the server."""

import secrets
from typing import Any

from veilvit_owner.data.datasets import classes_of, contents_digest, file_digests
from veilvit_owner.data.listing import Dataset, Labelled
from veilvit_owner.data.splits import Selection, select
from veilvit_owner.keystore.fingerprints import Fingerprints
from veilvit_owner.keystore.plan import Plan, spell_path
from veilvit_owner.keystore.records import Keys
from veilvit_owner.method.keys import ModelKey, make_keys
from veilvit_owner.options import Options
from veilvit_owner.reporter import Reporter
from veilvit_owner.workflow.estimate import estimate_cost
from veilvit_owner.workflow.planning import fingerprints_of, planned
from veilvit_owner.workflow.pretrained import fetch, find_backbone, network_spec
from veilvit_shared.cipher import AnyCipher


def choose(
    dataset: Dataset, options: Options, secret: str | None, reporter: Reporter
) -> tuple[Keys, Selection]:
    """New keys, and the photos to send under them."""
    # A backbone that can't be had must fail before it is tied to keys.
    fetch(backbone := find_backbone(options.backbone))
    if backbone.warning:
        reporter.warn(backbone.warning)
    listed = [photo for split in dataset.for_training() for photo in split]
    classes = classes_of(listed, dataset.source)
    reporter.note(str(dataset))
    tiling = options.tiling_for(listed)
    if tiling.window:
        reporter.note(f"The intensity window is {tiling.window}. --window sets another.")
    selection = select(dataset, classes, tiling, options.leaves_out_near_duplicates, reporter)
    model_key, cipher = make_keys(tiling, options.fixed_blocks, options.fixed_pixels, secret)
    if cipher.has_gaps or options.fixed_blocks or options.fixed_pixels:
        train = sorted(Labelled(photo.path, photo.label) for photo in selection["train"])
        reporter.warn(str(estimate_cost(train, options, model_key, cipher, reporter)))
    secrets.SystemRandom().shuffle(classes)
    return keys_record(options, model_key, cipher, classes, secrets.token_hex(16)), selection


def keys_record(
    options: Options, model_key: ModelKey, cipher: AnyCipher, classes: list[str], key_id: str
) -> Keys:
    backbone = find_backbone(options.backbone)
    return Keys(
        version=cipher.tiling.format_version,
        key_id=key_id,
        backbone=backbone.name,
        normalisation=backbone.normalisation,
        network=network_spec(options.backbone, cipher.tiling, len(classes)),
        fixed_blocks=options.fixed_blocks,
        fixed_pixels=options.fixed_pixels,
        model_key=model_key,
        cipher=cipher,
        classes=classes,
    )


def prepare(
    dataset: Dataset, options: Options, secret: str, reporter: Reporter, **settings: Any
) -> tuple[Keys, Plan, Fingerprints]:
    """`settings` are the plan's server, epochs and recipe."""
    keys, selection = choose(dataset, options, secret, reporter)
    plan = Plan(
        source=spell_path(dataset.source),
        contents=[contents_digest(file_digests(dataset), dataset.source)],
        keep_near_duplicates=options.keep_near_duplicates,
        keep_shared_layout=options.keep_shared_layout,
        photos=planned(selection, dataset),
        layout=dataset.settings,
        **settings,
    )
    return keys, plan, fingerprints_of(photo for split in selection.values() for photo in split)
