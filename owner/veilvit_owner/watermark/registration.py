"""Making a model's record and its commitment."""

import secrets
from pathlib import Path
from typing import NamedTuple

from veilvit_owner.keystore.home import Home, commitment_of
from veilvit_owner.keystore.records import Keys
from veilvit_owner.reporter import Reporter
from veilvit_owner.watermark.mark import Mark
from veilvit_owner.watermark.record import Commitment, Record, model_hash
from veilvit_owner.workflow.export import trained_weights
from veilvit_owner.workflow.pretrained import find_backbone, public_weights
from veilvit_owner.workflow.remote import Remote
from veilvit_shared.files import replace_private
from veilvit_shared.protocol.messages import ModelInfo


class Registration(NamedTuple):
    record: Path
    commitment_file: Path
    commitment: Commitment


def register(
    remote: Remote, home: Home, served: ModelInfo, keys: Keys, reporter: Reporter
) -> Registration:
    name = served.name
    model = trained_weights(remote, name, keys, served.version())
    hashed = model_hash(model)
    for path in home.watermarks(name):
        record = Record.load(path)
        if isinstance(record.mark, Mark) and record.header.model_hash == hashed:
            reporter.note("This model is registered already, and its first record is kept.")
            return _with_commitment_file(path, record)
    public = public_weights(find_backbone(keys.backbone), weight_init="skip")
    mark = Mark.make(model, public, secrets.randbits(256))
    record = Record.make(mark, keys.backbone, public, hashed, home.signing_key)
    record.save(path := home.next_watermark(name))
    return _with_commitment_file(path, record)


def _with_commitment_file(path: Path, record: Record) -> Registration:
    public_file = commitment_of(path)
    replace_private(public_file, record.commitment.model_dump_json(indent=1).encode())
    return Registration(path, public_file, record.commitment)
