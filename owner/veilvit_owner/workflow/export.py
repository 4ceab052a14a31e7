"""Downloading a trained model, as it is or as weights that plain timm loads."""

import json
import tempfile
from pathlib import Path

from safetensors.torch import load, save_file

from veilvit_owner.keystore.records import Keys
from veilvit_owner.method.model_cipher import decrypt_model
from veilvit_owner.workflow.pretrained import unfold_normalisation
from veilvit_owner.workflow.remote import Remote
from veilvit_shared.files import new_private_file
from veilvit_shared.nn.architectures import build_network, weights_bytes, weights_problem
from veilvit_shared.nn.network import Weights


def trained_weights(remote: Remote, name: str, keys: Keys, version: int | None = None) -> Weights:
    """Those of a version, or of the one that is served. They are still encrypted."""
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "weights")).open("wb") as file:
            remote.download_weights(name, version, file, weights_bytes(keys.network))
        if problem := weights_problem(keys.network, path):
            raise remote.connection.bad_reply(problem)
        return load(path.read_bytes())


def download(remote: Remote, name: str, keys: Keys, out: Path, decrypt: bool) -> None:
    with new_private_file(out) as draft:
        weights = trained_weights(remote, name, keys)
        weights, metadata = for_timm(weights, keys) if decrypt else (weights, {})
        save_file(weights, draft, {name: json.dumps(value) for name, value in metadata.items()})


def for_timm(encrypted: Weights, keys: Keys) -> tuple[Weights, dict[str, object]]:
    """A trained model decrypted, and what it takes to load and feed it."""
    spec, tiling = keys.network, keys.cipher.tiling
    weights = unfold_normalisation(decrypt_model(encrypted, keys.cipher.key), keys.normalisation)
    classes = sorted(keys.classes)
    head = {name: weights[name][keys.labels(classes)] for name in ("head.weight", "head.bias")}
    weights, arguments = build_network(spec).for_timm(weights | head)
    arguments = {"model_name": keys.backbone, "num_classes": spec.classes} | arguments
    return weights, {"timm": arguments, "classes": classes, "tiling": tiling.model_dump()}
