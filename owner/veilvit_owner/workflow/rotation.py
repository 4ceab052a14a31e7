"""Moving a trained model to new keys, without its photos and without training again.

A copy is sent under another name, and the server swaps it in at once. Repeating resumes.
"""

import secrets

import numpy as np
from safetensors import SafetensorError
from safetensors import numpy as numpy_files
from safetensors import torch as torch_files

from veilvit_owner.keystore.home import Home
from veilvit_owner.keystore.records import Keys
from veilvit_owner.method.keys import make_keys
from veilvit_owner.method.model_cipher import decrypt_model, encrypt_model
from veilvit_owner.reporter import Reporter
from veilvit_owner.workflow.export import trained_weights
from veilvit_owner.workflow.remote import Remote
from veilvit_owner.workflow.upload import send_base_weights
from veilvit_shared.cipher.paper import scramble_blocks, shuffle_pixels
from veilvit_shared.errors import ConflictError
from veilvit_shared.protocol.messages import ACTIVE_STATES, ModelInfo, ModelRequest


def rotate(remote: Remote, home: Home, model: ModelInfo, reporter: Reporter) -> ModelInfo:
    name, old = model.name, home.keys(model.name)
    if model.state in ACTIVE_STATES:
        raise ConflictError(f"Model {name!r} is training.", "Wait for it, or cancel it.")
    new = home.next_keys(name) or home.save_next_keys(name, _fresh(old))
    versions, begun = {v.number for v in model.versions}, remote.find(new.rotation_name)
    if begun and not versions.issuperset(v.number for v in begun.versions):
        remote.delete(begun.name)  # the model has been trained again since
    copy = remote.create(new.rotation_name, ModelRequest(key_id=new.key_id, network=new.network))
    if not copy.has_weights:
        send_base_weights(remote, copy.name, new, reporter)
    for number in sorted(versions - {v.number for v in copy.versions}):
        plain = decrypt_model(trained_weights(remote, name, old, number), old.cipher.key)
        moved = encrypt_model(plain, new.cipher.key)
        remote.upload(copy.name, f"versions/{number}", torch_files.save(moved))
    missing = sorted(remote.shards(name) - remote.shards(copy.name))
    for done, (split, number) in enumerate(missing, 1):
        shard = _rekeyed(remote, remote.download_shard(name, split, number), old, new)
        remote.upload_shard(copy.name, split, number, shard)
        reporter.progress("Moving photos to the new keys", done / len(missing))
    rotated = remote.rotate(name, copy.name)
    home.adopt_next_keys(name)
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
    return numpy_files.save({"tiles": tiles, "labels": labels})
