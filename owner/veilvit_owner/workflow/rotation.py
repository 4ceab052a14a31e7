"""Moving a trained model to new keys, without its photos and without training again.

A copy of each file is staged, and the server swaps them all in at once. Repeating resumes.
"""

import secrets

import numpy as np
from safetensors import SafetensorError
from safetensors import numpy as numpy_files
from safetensors import torch as torch_files

from veilvit_owner.data.photo_files import digest
from veilvit_owner.keystore.records import Keys
from veilvit_owner.method.keys import make_keys
from veilvit_owner.method.model_cipher import decrypt_model, encrypt_model
from veilvit_owner.workflow.export import trained_weights
from veilvit_owner.workflow.owned import CATCH_UP, OwnedModel
from veilvit_owner.workflow.remote import Remote
from veilvit_owner.workflow.upload import base_weights
from veilvit_shared.cipher.paper import scramble_blocks, shuffle_pixels
from veilvit_shared.errors import ConflictError
from veilvit_shared.protocol.messages import ACTIVE_STATES, ModelInfo, RotationRequest


def rotate(owned: OwnedModel) -> ModelInfo:
    name, home, key_id = owned.name, owned.home, owned.home.keys(owned.name).key_id
    old, plan, contents = state = owned.state()
    model, remote = contents.model, owned.remote.at(contents.model)
    if old.key_id != key_id:  # an earlier rotation has just been finished
        return model
    if model.state in ACTIVE_STATES:
        raise ConflictError(f"Model {name!r} is training.", "Wait for it, or cancel it.")
    if state.unknown:  # under new checksums, no home would know them
        raise ConflictError(f"Photos were added to {name!r} from another machine.", CATCH_UP)
    new = old.rotated_to(next(iter(home.next_keys(name)), None) or _fresh(old))
    home.save_next_keys(name, new)

    def stage_weights(weights: bytes, classes: int) -> str:
        if (checksum := digest(weights)) not in contents.staged:
            remote.stage_weights(name, checksum, weights, classes)
        return checksum

    classes, versions, moved = model.network.classes, {}, {}
    base = stage_weights(base_weights(new.with_classes(classes)), classes)
    for version in model.versions:
        plain = decrypt_model(trained_weights(remote, name, old, version), old.cipher.key)
        weights = torch_files.save(encrypt_model(plain, new.cipher.key))
        versions[version.number] = stage_weights(weights, version.classes)
    for done, checksum in enumerate(state.checksums, 1):
        shard = _rekeyed(remote, remote.download_shard(name, checksum), old, new)
        moved[checksum] = digest(shard)
        if moved[checksum] not in contents.staged:
            remote.stage_shard(name, moved[checksum], shard)
        owned.reporter.progress("Moving photos to the new keys", done / len(contents.images))
    rows = {after: plan.shards[before] for before, after in moved.items()}
    home.replace_plan(name, plan := plan.changed(shards=plan.shards | rows, proposed=list(rows)))
    shards = {split: [moved[c] for c in checksums] for split, checksums in contents.shards.items()}
    swap = RotationRequest(key_id=new.key_id, weights=base, versions=versions, shards=shards)
    rotated = remote.rotate(name, swap)
    home.replace_keys(name, new)
    home.replace_plan(name, plan.changed(held=list(rows), proposed=None))
    return rotated


def _fresh(old: Keys) -> Keys:
    """The per-image secret stays: under another, a photo would give the server a second view."""
    fixed = (old.fixed_blocks, old.fixed_pixels)
    model_key, cipher = make_keys(old.cipher.tiling, *fixed, old.cipher.key.secret)
    if not old.network.geometry.has_positions:  # no weights could make up for another order
        key = cipher.key.model_copy(update={"blocks": old.cipher.key.blocks})
        cipher = cipher.model_copy(update={"key": key})
    changes = {"key_id": secrets.token_hex(16), "model_key": model_key, "cipher": cipher}
    return old.model_copy(update=changes)


def _rekeyed(remote: Remote, content: bytes, old: Keys, new: Keys) -> bytes:
    try:
        shard = numpy_files.load(content)
        tiles, labels = shard["tiles"], shard["labels"]
    except (SafetensorError, KeyError, TypeError):
        raise remote.connection.bad_reply("it is not a shard") from None
    if tiles.shape[1:] != (old.network.tiles, old.network.values):
        raise remote.connection.bad_reply("its tiles have the wrong shape")
    before, after = old.cipher, new.cipher
    tiles = shuffle_pixels(tiles, np.argsort(before.value_order)[after.value_order])
    if before.one_order:
        tiles = scramble_blocks(tiles, np.argsort(before.key.blocks)[list(after.key.blocks)])
    return numpy_files.save({"tiles": tiles, "labels": labels}, {"source": digest(content)})
