"""Attack 1: an encrypted model's rows are the pretrained model's rows in another order."""

import torch
from torch import Tensor

from veilvit_owner.audit.symmetry import Indices
from veilvit_owner.method.model_cipher import EMBEDDING
from veilvit_shared.nn.network import Weights


def recover_model_key(encrypted: Weights, public: Weights, blocks: int) -> tuple[Indices, Indices]:
    """k_M, as its order of `blocks` blocks, where the model has rows for them, and of values."""
    values = _nearest(*(weights[EMBEDDING].flatten(1).T for weights in (encrypted, public)))
    if not blocks or "pos_embed" not in public:
        return values[:0], values
    return _nearest(*(weights["pos_embed"][0, -blocks:] for weights in (encrypted, public))), values


def _nearest(rows: Tensor, known: Tensor) -> Indices:
    return torch.cdist(rows.double(), known.double()).argmin(dim=1).numpy()
