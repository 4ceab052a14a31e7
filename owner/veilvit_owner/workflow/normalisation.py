"""Moving a backbone's own scaling of each colour into its patch embedding, and back.

After pixel shuffling the server can't tell the colours apart, so it scales every value alike.
"""

import torch
from torch import Tensor

from veilvit_owner.keystore.records import Normalisation
from veilvit_owner.method.model_cipher import EMBEDDING
from veilvit_shared.nn.network import Weights

_BIAS = "patch_embed.proj.bias"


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
