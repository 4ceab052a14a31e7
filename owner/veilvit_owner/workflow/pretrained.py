"""timm's pretrained backbones, made ready for tiles."""

import os
import re
from typing import Any, NamedTuple

# huggingface_hub reads this once, as it is imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import huggingface_hub
import timm
import torch
from torch import Tensor

from veilvit_owner.keystore.records import Keys, Normalisation
from veilvit_owner.method.model_cipher import EMBEDDING, encrypt_model
from veilvit_shared.cipher import SCHEMES
from veilvit_shared.cipher.tiling import Tiling
from veilvit_shared.errors import InputError
from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.network import Weights
from veilvit_shared.protocol.backbones import ARCHITECTURES, architecture_of
from veilvit_shared.protocol.messages import NetworkSpec

_BIAS = "patch_embed.proj.bias"


class Backbone(NamedTuple):
    name: str  # with timm's tag, so that it means the same weights in every version of timm
    repository: str
    normalisation: Normalisation
    licence: str = ""

    @property
    def warning(self) -> str:
        if not re.search(r"\bnc\b|non.?commercial", self.licence):
            return ""
        return f"{self.name} has the licence {self.licence}, which rules out commercial use."


def find_backbone(backbone: str) -> Backbone:
    architecture = architecture_of(backbone)
    names = timm.list_pretrained(f"{architecture}.*")
    config = (
        timm.models.get_pretrained_cfg(backbone) if backbone in [architecture, *names] else None
    )
    if config is None or not config.hf_hub_id:
        raise InputError(
            f"Unknown backbone {backbone!r}: timm has no such weights.",
            f"Choose one of {', '.join(names) or 'the other architectures'}.",
        )
    normalisation = Normalisation(mean=config.mean, deviation=config.std)
    return Backbone(
        f"{architecture}.{config.tag}", config.hf_hub_id, normalisation, config.license or ""
    )


def network_spec(backbone: str, tiling: Tiling, classes: int) -> NetworkSpec:
    architecture, ordered = architecture_of(backbone), SCHEMES[tiling.scheme].one_order
    own, patch = ARCHITECTURES[architecture], tiling.patch or tiling.tile
    return NetworkSpec(
        architecture=architecture,
        classes=classes,
        tiles=tiling.tiles,
        positions="per_tile" if ordered else "arbitrary" if own.has_positions else "shared",
        pooling=own.ordered_pooling if ordered else "mean",
        patch=None if patch == own.patch else patch,
    )


def encrypted_backbone(keys: Keys, *, pretrained: bool = True) -> Weights:
    """The model that the owner uploads: the backbone under the model key k_M."""
    plain = plain_weights(keys.backbone, keys.network, pretrained=pretrained)
    return encrypt_model(plain, keys.model_key)


def plain_weights(backbone: str, spec: NetworkSpec, *, pretrained: bool = True) -> Weights:
    """A backbone as a `TileNetwork` takes it, with a blank head, before any key is applied."""
    found, arguments = find_backbone(backbone), spec.geometry.timm_arguments()
    if pretrained:
        weights = public_weights(found, weight_init="skip", **arguments)
    else:
        weights = dict(timm.create_model(spec.architecture, **arguments).state_dict())
    return fold_normalisation(build_network(spec).from_timm(weights), found.normalisation)


def public_weights(backbone: Backbone, **arguments: Any) -> Weights:
    """Without the head. For another patch or image size, timm resamples the embeddings."""
    overlay = {"file": fetch(backbone), "custom_load": False}
    model = timm.create_model(
        backbone.name, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=0, **arguments
    )
    return dict(model.state_dict())


def fetch(backbone: Backbone) -> str:
    """Only safetensors: left to itself, timm falls back to pickles."""
    place = (backbone.repository, "model.safetensors")
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(*place), str):
        return cached
    try:
        return huggingface_hub.hf_hub_download(*place)
    except Exception as error:  # the hub passes on the errors of whichever HTTP library it uses
        raise InputError(
            f"Can't download {backbone.repository} from huggingface.co ({type(error).__name__}).",
            "Check the connection, or choose another --backbone.",
        ) from None


def fold_normalisation(weights: Weights, normalisation: Normalisation) -> Weights:
    """Make a model take the server's one scaling: shuffled, the colours can't be told apart."""
    return _absorb(weights, *_from_server_scale(normalisation))


def unfold_normalisation(weights: Weights, normalisation: Normalisation) -> Weights:
    gain, offset = _from_server_scale(normalisation)
    return _absorb(weights, 1 / gain, -offset / gain)


def _from_server_scale(normalisation: Normalisation) -> tuple[Tensor, Tensor]:
    """For each channel, normalised = gain × scaled + offset."""
    mean = torch.tensor(normalisation.mean).view(3, 1, 1)
    deviation = torch.tensor(normalisation.deviation).view(3, 1, 1)
    return 0.5 / deviation, (0.5 - mean) / deviation


def _absorb(weights: Weights, gain: Tensor, offset: Tensor) -> Weights:
    embedding = weights[EMBEDDING]
    bias = weights[_BIAS] + (embedding * offset).sum(dim=(1, 2, 3))
    return weights | {EMBEDDING: embedding * gain, _BIAS: bias}
