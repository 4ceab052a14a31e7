"""Sending whatever part of a plan the server does not have yet."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from veilvit_owner.data.photo_files import digest, photo_bytes
from veilvit_owner.keystore.records import Keys, Plan, PlannedPhoto, parse_path
from veilvit_owner.reporter import Reporter
from veilvit_owner.workflow.remote import Remote
from veilvit_shared.cipher.tiling import Pixels
from veilvit_shared.errors import ConflictError, InputError, PhotoError
from veilvit_shared.parallel import in_parallel
from veilvit_shared.photos.reading import encrypt_photo
from veilvit_shared.protocol.messages import ModelInfo, ModelRequest, Split


def send_missing(
    remote: Remote, name: str, keys: Keys, plan: Plan, root: Path, reporter: Reporter
) -> ModelInfo:
    model = remote.create(name, ModelRequest(key_id=keys.key_id, network=keys.network))
    stored = stored_shards(remote, name, plan)
    missing = [
        (split, number, photos)
        for split, shards in plan.shards.items()
        for number, photos in enumerate(shards)
        if (split, number) not in stored
    ]
    if missing:
        scheme = keys.cipher.tiling.scheme
        if keys.cipher.warning:
            reporter.warn(keys.cipher.warning)
        count = sum(len(photos) for _, _, photos in missing)
        reporter.note(f"Sending {count} photos in {scheme} to {remote.connection.server}")
    if not model.has_weights:
        send_base_weights(remote, name, keys, reporter)

    def encrypt(photo: PlannedPhoto) -> Pixels:
        path, content = root / parse_path(photo.path), b""
        with suppress(PhotoError):
            content = photo_bytes(path)
        if digest(content) != photo.sha256:
            raise InputError(
                f"{path} has changed or gone since the upload of {name!r} began.",
                "Put it back, or pass the folder's new place, or start again under another name.",
            )
        return encrypt_photo(keys.cipher, content)

    encrypted = in_parallel(encrypt, (photo for _, _, photos in missing for photo in photos))

    def shards() -> Iterator[tuple[Split, int, bytes]]:
        for split, number, photos in missing:
            tiles = np.stack([next(encrypted) for _ in photos])
            labels = np.array([photo.label for photo in photos], np.int64)
            yield split, number, save({"tiles": tiles, "labels": labels})

    sent = in_parallel(lambda shard: remote.upload_shard(name, *shard), shards(), threads=1)
    for done, _ in enumerate(sent, 1):
        reporter.progress("Sending photos", done / len(missing))
    return remote.describe(name)


def stored_shards(remote: Remote, name: str, plan: Plan) -> set[tuple[Split, int]]:
    stored = remote.shards(name)
    if any(number >= len(plan.shards[split]) for split, number in stored):
        raise ConflictError(
            f"Photos were added to {name!r} from another machine.",
            "Run `veilvit-owner export-keys` there, and `import-keys` here.",
        )
    return stored


def send_base_weights(remote: Remote, name: str, keys: Keys, reporter: Reporter) -> None:
    # torch is slow to load, and picking up a finished upload has no need of it.
    from safetensors.torch import save as save_weights

    from veilvit_owner.workflow.pretrained import encrypted_backbone

    content = save_weights(encrypted_backbone(keys))
    remote.upload(
        name, "weights", content, lambda done: reporter.progress("Sending the model", done)
    )
