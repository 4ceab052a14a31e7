"""Downloading a trained model, as it is or as weights that plain timm loads."""

import json
from pathlib import Path

import torch
from safetensors.torch import load, save_file

from veilvit_owner.model_cipher import decrypt_model, unfold_normalisation
from veilvit_owner.records import Keys
from veilvit_owner.remote import Remote
from veilvit_shared.files import new_private_file
from veilvit_shared.network import TileNetwork, weights_bytes, weights_problem


def download(
    remote: Remote, name: str, keys: Keys, out: Path, decrypt: bool, version: int | None = None
) -> None:
    with new_private_file(out) as draft:
        with draft.open("wb") as file:
            remote.download_weights(name, version, file, weights_bytes(keys.network))
        if problem := weights_problem(keys.network, draft):
            raise remote.connection.bad_reply(problem)
        if decrypt:
            _rewrite_for_timm(draft, keys, TileNetwork(keys.network).prefix_rows)


def _rewrite_for_timm(path: Path, keys: Keys, prefix_rows: int) -> None:
    spec, tiling = keys.network, keys.cipher.tiling
    weights = decrypt_model(load(path.read_bytes()), keys.cipher.key)
    weights = unfold_normalisation(weights, keys.normalisation)
    classes = sorted(keys.classes)
    numbers = {name: number for number, name in enumerate(keys.classes)}
    for name in ("head.weight", "head.bias"):
        weights[name] = weights[name][[numbers[label] for label in classes]]
    prefix, rows = weights["pos_embed"].tensor_split([prefix_rows], dim=1)
    weights["pos_embed"] = torch.cat([prefix, rows.expand(-1, spec.tiles, -1)], dim=1)
    arguments = {
        "model_name": keys.backbone,
        "num_classes": spec.classes,
        "img_size": tiling.grid * tiling.tile,
        "global_pool": "token" if spec.pooling == "token" else "avg",
        "fc_norm": False,
    }
    metadata = {"timm": arguments, "classes": classes, "tiling": tiling.model_dump()}
    save_file(weights, path, {name: json.dumps(value) for name, value in metadata.items()})
