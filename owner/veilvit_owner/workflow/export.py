"""Downloading a trained model, and running a decrypted one without the server."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, load_file, save_file

from veilvit_client import Invitation, Prediction
from veilvit_owner.keystore.records import Keys
from veilvit_owner.method.keys import make_keys
from veilvit_owner.method.model_cipher import decrypt_model
from veilvit_owner.workflow.pretrained import find_backbone, unfold_normalisation
from veilvit_owner.workflow.remote import Remote
from veilvit_shared.cipher.base import Cipher
from veilvit_shared.cipher.tiling import Pixels, Tiling
from veilvit_shared.errors import InputError
from veilvit_shared.files import new_private_file
from veilvit_shared.nn.architectures import build_network, weights_bytes, weights_problem
from veilvit_shared.nn.network import Weights, in_sets
from veilvit_shared.photos.reading import Photo, read_for
from veilvit_shared.protocol.messages import VersionInfo


def trained_weights(remote: Remote, name: str, keys: Keys, version: VersionInfo) -> Weights:
    """They are still encrypted."""
    network = keys.network.with_classes(version.classes)
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "weights")).open("wb") as file:
            remote.under_key(keys.key_id).download_weights(
                name, version.number, file, weights_bytes(network)
            )
        if problem := weights_problem(network, path):
            raise remote.connection.bad_reply(problem)
        return load(path.read_bytes())


def download(
    remote: Remote, name: str, keys: Keys, version: VersionInfo, out: Path, decrypt: bool
) -> None:
    with new_private_file(out) as draft:
        weights = trained_weights(remote, name, keys, version)
        metadata: dict[str, object] = {}
        if decrypt:
            weights, metadata = for_timm(weights, keys.with_classes(version.classes))
            metadata["set_size"] = version.serving.set_size
        save_file(weights, draft, {key: json.dumps(value) for key, value in metadata.items()})


def for_timm(encrypted: Weights, keys: Keys) -> tuple[Weights, dict[str, object]]:
    """A trained model decrypted, and what it takes to load and feed it."""
    spec, tiling = keys.network, keys.cipher.tiling
    weights = unfold_normalisation(decrypt_model(encrypted, keys.cipher.key), keys.normalisation)
    classes = sorted(keys.classes)
    head = {name: weights[name][keys.labels(classes)] for name in ("head.weight", "head.bias")}
    weights, arguments = build_network(spec).for_timm(weights | head)
    arguments = {"model_name": keys.backbone, "num_classes": spec.classes} | arguments
    return weights, {"timm": arguments, "classes": classes, "tiling": tiling.model_dump()}


@dataclass(frozen=True)
class ExportedModel:
    model: Any  # plain timm, in eval mode
    classes: list[str]  # in the order of its outputs
    cipher: Cipher
    set_size: int | None  # if so, it reads that many tiles at a time, in one row

    @torch.inference_mode()
    def predict(self, photo: Photo, *, top: int = 3) -> Prediction:
        """As `Client.predict`: the `top` classes of `photo`, or a PhotoError."""
        pixels, config = read_for(self.cipher.tiling, photo)[None], self.model.pretrained_cfg
        if self.model.global_pool != "token":  # it has learned from scrambled tiles
            pixels = self._laid_out(self.cipher.unkeyed_tiles(pixels)[0])
        scaled = torch.tensor((pixels / 255 - config["mean"]) / config["std"]).permute(0, 3, 1, 2)
        logits = self.model(scaled.to(next(self.model.parameters()))).mean(dim=0)
        return Prediction.from_logits(logits.float().cpu().numpy(), self.classes, top)

    def _laid_out(self, tiles: Pixels) -> Pixels:
        if self.set_size is None:
            return self.cipher.tiling.paste(tiles)
        side = self.cipher.tiling.tile
        sets = in_sets(tiles.reshape(*tiles.shape[:2], -1), self.set_size)
        rows = sets.reshape(len(sets), -1, 3, side, side).transpose(0, 3, 1, 4, 2)
        return rows.reshape(len(sets), side, -1, 3)


def _read_sets(model: Any, tiling: Tiling, size: int) -> None:
    """A set takes the first position rows as they are, where timm would resample them all."""
    rows = model.pos_embed.data[:, : model.pos_embed.shape[1] - tiling.tiles + size]
    model.set_input_size((tiling.tile, tiling.tile * size))
    model.pos_embed = torch.nn.Parameter(rows)


def load_exported(path: str | Path, invitation: str | Path | None = None) -> ExportedModel:
    """Open the file at `path`, from `download --decrypt`. Any other file raises InputError.

    With the model's `invitation`, mosaic draws the same tints as a client does, and so gives the
    server's confidences. A Swin in `paper` always needs it, for the order of the blocks.
    """
    try:
        with safe_open(path, "pt") as file:
            about = {name: json.loads(text) for name, text in (file.metadata() or {}).items()}
        arguments, tiling = about["timm"], Tiling(**about["tiling"])
        find_backbone(arguments["model_name"])  # the file must not make timm fetch or unpickle
        model = timm.create_model(**arguments, pretrained=False, checkpoint_path=None)
        model.load_state_dict(load_file(path))
        if set_size := about.get("set_size"):
            _read_sets(model, tiling, set_size)
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, RuntimeError):
        hint = "Give a file made by `veilvit-owner download --decrypt`."
        raise InputError(f"{path} is not a decrypted veilvit model.", hint) from None
    stand_in = make_keys(tiling, secret="0" * 64)[1]  # nothing is sent, so any key will do
    cipher = Invitation.load(invitation).cipher if invitation else stand_in
    needs_order = cipher.one_order and model.global_pool != "token"
    if cipher.tiling != tiling or (needs_order and not invitation):
        raise InputError(f"{path} needs its own model's invitation.", "Pass that as `invitation`.")
    return ExportedModel(model.eval(), about["classes"], cipher, set_size)
