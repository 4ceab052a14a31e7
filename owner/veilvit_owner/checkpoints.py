"""Public timm checkpoints, made ready for tiles."""

import os
from typing import NamedTuple

# huggingface_hub reads this once, as it is imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import huggingface_hub
import timm
import torch

from veilvit_owner.model_cipher import fold_normalisation
from veilvit_owner.records import Normalisation
from veilvit_shared.backbones import ARCHITECTURES, architecture_of
from veilvit_shared.errors import InputError
from veilvit_shared.messages import NetworkSpec
from veilvit_shared.network import TileNetwork, Weights
from veilvit_shared.tiling import Tiling


class Checkpoint(NamedTuple):
    name: str  # with timm's tag, so that it means the same weights in every version of timm
    repository: str
    normalisation: Normalisation


def find_checkpoint(backbone: str) -> Checkpoint:
    architecture = architecture_of(backbone)
    names = timm.list_pretrained(f"{architecture}.*")
    config = (
        timm.models.get_pretrained_cfg(backbone) if backbone in [architecture, *names] else None
    )
    if config is None or not config.hf_hub_id:
        raise InputError(
            f"Unknown backbone {backbone!r}: timm has no such checkpoint.",
            f"Choose one of {', '.join(names) or 'the other architectures'}.",
        )
    normalisation = Normalisation(mean=config.mean, deviation=config.std)
    return Checkpoint(f"{architecture}.{config.tag}", config.hf_hub_id, normalisation)


def network_spec(backbone: str, tiling: Tiling, classes: int) -> NetworkSpec:
    ordered = tiling.scheme == "paper"
    return NetworkSpec(
        architecture=architecture_of(backbone),
        classes=classes,
        tiles=tiling.tiles,
        positions="per_tile" if ordered else "shared",
        pooling="token" if ordered else "mean",
    )


def plain_weights(checkpoint: Checkpoint, spec: NetworkSpec) -> Weights:
    """The checkpoint as `TileNetwork` takes it, with a blank head, before any key is applied."""
    vit = timm.create_model(
        checkpoint.name,
        pretrained=True,
        pretrained_cfg_overlay={"file": fetch(checkpoint), "custom_load": False},
        num_classes=0,
        img_size=ARCHITECTURES[spec.architecture].image_size,
        weight_init="skip",
    )
    weights = dict(vit.state_dict())
    positions = weights["pos_embed"]
    weights["head.weight"] = torch.zeros(spec.classes, positions.shape[-1])
    weights["head.bias"] = torch.zeros(spec.classes)
    if spec.positions == "shared":
        prefix = TileNetwork(spec).prefix_rows
        shared_row = positions[:, prefix:].mean(dim=1, keepdim=True)
        weights["pos_embed"] = torch.cat([positions[:, :prefix], shared_row], dim=1)
    return fold_normalisation(weights, checkpoint.normalisation)


def fetch(checkpoint: Checkpoint) -> str:
    """Only safetensors: left to itself, timm falls back to pickles."""
    place = (checkpoint.repository, "model.safetensors")
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(*place), str):
        return cached
    try:
        return huggingface_hub.hf_hub_download(*place)
    except Exception as error:  # the hub passes on the errors of whichever HTTP library it uses
        raise InputError(
            f"Can't download {checkpoint.repository} from huggingface.co ({type(error).__name__}).",
            "Check the connection, or choose another --backbone.",
        ) from None
