"""Sending whatever part of a plan the server does not have yet."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from veilvit_owner.datasets import file_digest
from veilvit_owner.options import PAPER_WARNING
from veilvit_owner.records import Keys, Plan, PlannedPhoto, parse_path
from veilvit_owner.remote import Remote
from veilvit_owner.reporter import Reporter
from veilvit_shared.errors import InputError
from veilvit_shared.messages import ModelInfo, ModelRequest
from veilvit_shared.parallel import in_parallel
from veilvit_shared.photos import read_for
from veilvit_shared.tiling import Pixels

_CHUNK_BYTES = 2**20


def send_missing(
    remote: Remote, name: str, keys: Keys, plan: Plan, root: Path, reporter: Reporter
) -> ModelInfo:
    model = remote.create(name, ModelRequest(key_id=keys.key_id, network=keys.network))
    stored = {(split, n) for split, numbers in remote.shards(name).items() for n in numbers}
    missing = [
        (split, number, photos)
        for split, shards in plan.shards.items()
        for number, photos in enumerate(shards)
        if (split, number) not in stored
    ]
    if missing:
        scheme = keys.cipher.tiling.scheme
        if scheme == "paper":
            reporter.warn(PAPER_WARNING)
        count = sum(len(photos) for _, _, photos in missing)
        reporter.note(f"Sending {count} photos in {scheme} to {remote.connection.server}")
    if not model.has_weights:
        _send_weights(remote, name, keys, reporter)

    def encrypt(photo: PlannedPhoto) -> Pixels:
        path = root / parse_path(photo.path)
        if file_digest(path) != photo.sha256:
            raise InputError(
                f"{path} has changed or gone since the upload of {name!r} began.",
                "Put it back, or pass the folder's new place, or start again under another name.",
            )
        return keys.cipher.encrypt(read_for(keys.cipher.tiling, path)[None])[0]

    encrypted = in_parallel(encrypt, (photo for _, _, photos in missing for photo in photos))
    for done, (split, number, photos) in enumerate(missing, 1):
        tiles = np.stack([next(encrypted) for _ in photos])
        labels = np.array([photo.label for photo in photos], np.int64)
        remote.upload_shard(name, split, number, save({"tiles": tiles, "labels": labels}))
        reporter.progress("Sending photos", done / len(missing))
    return remote.describe(name)


def _send_weights(remote: Remote, name: str, keys: Keys, reporter: Reporter) -> None:
    # torch is slow to load, and picking up a finished upload has no need of it.
    from safetensors.torch import save as save_weights

    from veilvit_owner.checkpoints import find_checkpoint, plain_weights
    from veilvit_owner.model_cipher import encrypt_model

    plain = plain_weights(find_checkpoint(keys.backbone), keys.network)
    content = save_weights(encrypt_model(plain, keys.model_key))

    def chunks() -> Iterator[bytes]:
        for start in range(0, len(content), _CHUNK_BYTES):
            yield content[start : start + _CHUNK_BYTES]
            reporter.progress("Sending the model", min((start + _CHUNK_BYTES) / len(content), 1))

    remote.upload_weights(name, chunks(), hashlib.sha256(content).hexdigest())
