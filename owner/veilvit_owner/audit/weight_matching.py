"""Attack 1: an encrypted model's rows are the public checkpoint's rows in another order."""

import torch
from torch import Tensor

from veilvit_owner.audit.symmetry import Indices
from veilvit_owner.model_cipher import EMBEDDING
from veilvit_shared.network import Weights


def recover_model_key(encrypted: Weights, public: Weights, blocks: int) -> tuple[Indices, Indices]:
    """k_M, as its order of `blocks` blocks and its order of values."""
    first = public["pos_embed"].shape[1] - blocks
    return (
        _nearest(*(weights["pos_embed"][0, first:] for weights in (encrypted, public))),
        _nearest(*(weights[EMBEDDING].flatten(1).T for weights in (encrypted, public))),
    )


def _nearest(rows: Tensor, known: Tensor) -> Indices:
    if not len(rows):
        return torch.empty(0, dtype=torch.long).numpy()
    return torch.cdist(rows.double(), known.double()).argmin(dim=1).numpy()
