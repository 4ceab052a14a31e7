"""Encrypting a pretrained ViT, as in section 3.2 of Horio, Nishikawa and Kiya.

Only the embeddings change. The patch embedding E has a column for each value of a block, and the
position embedding has a row for each block, so reordering them mirrors what is done to an image.
"""

from collections.abc import Sequence

import numpy as np

from veilvit_owner.method.keys import ModelKey
from veilvit_shared.cipher.image_key import ImageKey
from veilvit_shared.nn.network import Weights

EMBEDDING = "patch_embed.proj.weight"  # (width, 3, patch, patch)


def encrypt_model(weights: Weights, key: ModelKey | ImageKey) -> Weights:
    """The pretrained model takes k_M. A trained one that moves to new keys takes the new k_I."""
    return _reorder(weights, key.blocks, key.values)


def decrypt_model(weights: Weights, key: ImageKey) -> Weights:
    """Invert k_I, not k_M: a fine-tuned model has learned to read images under k_I."""
    return _reorder(weights, np.argsort(key.blocks).tolist(), np.argsort(key.values).tolist())


def _reorder(weights: Weights, blocks: Sequence[int], values: Sequence[int]) -> Weights:
    embedding = weights[EMBEDDING]
    shuffled = embedding.flatten(1)[:, list(values)].reshape(embedding.shape)  # equation 4
    weights = weights | {EMBEDDING: shuffled.contiguous()}
    if (positions := weights.get("pos_embed")) is not None:  # a Swin has none
        prefix = positions.shape[1] - len(blocks)  # the class token's row never moves: equation 2
        rows = [*range(prefix), *(prefix + block for block in blocks)]
        weights["pos_embed"] = positions[:, rows].contiguous()  # equation 3
    return weights
