"""Encrypting a model's patch embedding and position rows, and undoing it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from veilvit_owner.keystore.records import Normalisation
from veilvit_owner.method.keys import ModelKey
from veilvit_shared.cipher.image_key import ImageKey
from veilvit_shared.nn.network import Weights

EMBEDDING = "patch_embed.proj.weight"  # (width, 3, patch, patch)
_BIAS = "patch_embed.proj.bias"


def encrypt_model(weights: Weights, key: ModelKey) -> Weights:
    return _reorder(weights, key.blocks, key.values)


def decrypt_model(weights: Weights, key: ImageKey) -> Weights:
    """Invert k_I, not k_M: a fine-tuned model has learned to read images under k_I."""
    return _reorder(weights, _inverse(key.blocks), _inverse(key.values))


def fold_normalisation(weights: Weights, normalisation: Normalisation) -> Weights:
    """Make a model take the server's channel-blind scaling in place of its own normalisation."""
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


def _reorder(weights: Weights, blocks: Sequence[int], values: Sequence[int]) -> Weights:
    embedding = weights[EMBEDDING]
    shuffled = embedding.flatten(1)[:, list(values)].reshape(embedding.shape)
    weights = weights | {EMBEDDING: shuffled.contiguous()}
    if (positions := weights.get("pos_embed")) is not None:  # a Swin has none
        prefix = positions.shape[1] - len(blocks)  # rows that never move
        rows = [*range(prefix), *(prefix + block for block in blocks)]
        weights["pos_embed"] = positions[:, rows].contiguous()
    return weights


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
