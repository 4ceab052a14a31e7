"""Making a model's record and its commitment."""

import secrets
from pathlib import Path
from typing import NamedTuple

import numpy as np

from veilvit_owner.data.listing import LAYOUT_HINT, Dataset
from veilvit_owner.data.sampling import Sample, draw_sample
from veilvit_owner.keystore.home import Home, commitment_of
from veilvit_owner.keystore.records import Keys
from veilvit_owner.reporter import Reporter
from veilvit_owner.watermark.mark import Mark
from veilvit_owner.watermark.record import Commitment, Record, model_hash
from veilvit_owner.workflow.export import trained_weights
from veilvit_owner.workflow.pretrained import encrypted_backbone, find_backbone, public_weights
from veilvit_owner.workflow.recipes import choose_recipe
from veilvit_owner.workflow.remote import Remote
from veilvit_shared.errors import InputError
from veilvit_shared.files import replace_private
from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.hardware import choose_hardware
from veilvit_shared.nn.network import Weights
from veilvit_shared.protocol.messages import ModelInfo
from veilvit_shared.training.examples import Examples
from veilvit_shared.training.loop import FineTuning

CONTROL_PHOTOS = 48


class Registration(NamedTuple):
    record: Path
    commitment_file: Path
    commitment: Commitment


def register(
    remote: Remote, home: Home, served: ModelInfo, keys: Keys, dataset: Dataset, reporter: Reporter
) -> Registration:
    name = served.name
    listed = [p for p in dataset.for_training()[0] if p.label in keys.classes]
    sample = draw_sample(listed, CONTROL_PHOTOS, keys.cipher.tiling, reporter)
    if len(set(sample.labels)) < 2:
        cause = f"{dataset.source} has photos of fewer than two of {name}'s classes."
        raise InputError(cause, LAYOUT_HINT)
    model = trained_weights(remote, name, keys, served.version())
    hashed = model_hash(model)
    for path in home.watermarks(name):
        if (record := Record.load(path)).header.model_hash == hashed:
            reporter.note("This model is registered already, and its first record is kept.")
            return _with_commitment_file(path, record)
    reporter.note("Training a small independent model, to tell yours from any other.")
    control = _control(keys, sample)
    public = public_weights(find_backbone(keys.backbone), weight_init="skip")
    mark = Mark.make(model, control, public, secrets.randbits(256))
    record = Record.make(mark, keys.backbone, public, hashed, home.signing_key)
    record.save(path := home.next_watermark(name))
    return _with_commitment_file(path, record)


def _control(keys: Keys, sample: Sample) -> Weights:
    """A brief fine-tune on the same photos goes where any fine-tune on them would."""
    network = build_network(keys.network, encrypted_backbone(keys))
    tiles, labels = keys.cipher.encrypt(sample.pixels), np.array(keys.labels(sample.labels))
    one = Examples(tiles[:1], labels[:1])  # with a single epoch, validation has nothing to choose
    recipe = choose_recipe("default", keys, CONTROL_PHOTOS, epochs=1)
    FineTuning(network, Examples(tiles, labels), one, recipe, choose_hardware()).run()
    return network.cpu().state_dict()


def _with_commitment_file(path: Path, record: Record) -> Registration:
    public_file = commitment_of(path)
    replace_private(public_file, record.commitment.model_dump_json(indent=1).encode())
    return Registration(path, public_file, record.commitment)
