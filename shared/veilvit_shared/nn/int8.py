"""Linear layers in 8-bit integers, on x86 processors. `quantising` prepares their weights.

A scale is either fixed or a token's own, so an answer never depends on the rest of its batch.
"""

import torch
from torch import Tensor, nn

from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.network import TileNetwork, Weights

# `Int8Linear`'s arguments in order, under the names that stored files give them.
STORED_NAMES = ("whole", "steps", "bias", "gains", "shifts", "zero", "per_token")
TOP_LEVEL = 255


class Int8Linear(nn.Module):
    """(tokens × gains + shifts) @ (quantised weights × scales).T + bias.

    The first bracket is rounded to levels that count from `zero`. If `per_token`, each token is
    stretched to fill them.
    """

    def __init__(
        self,
        quantised: Tensor,
        scales: Tensor,
        bias: Tensor,
        gains: Tensor,
        shifts: Tensor,
        zero: Tensor,
        per_token: Tensor,
    ) -> None:
        super().__init__()
        self._per_token, self._bias = bool(per_token), bias
        self._below, self._above = -zero, TOP_LEVEL - zero
        self._start = zero + 0.5  # levels are cut off, not rounded
        self._gains, self._shifts = gains, shifts if per_token else shifts + self._start
        offsets = -zero * quantised.sum(dim=1) * scales + (0 if per_token else bias)
        packed = torch.ops.onednn.qlinear_prepack(quantised, None)
        self._weights = (packed, scales, torch.zeros(len(scales), dtype=torch.long), offsets)

    def forward(self, tokens: Tensor) -> Tensor:
        rows = torch.addcmul(self._shifts, tokens, self._gains)
        if not self._per_token:
            return self._product(rows.clamp_(0, TOP_LEVEL))
        scale = torch.maximum(
            rows.amax(dim=-1, keepdim=True).div_(self._above),
            rows.amin(dim=-1, keepdim=True).div_(self._below),
        ).clamp_(min=1e-6)
        product = self._product(torch.addcdiv(self._start, rows, scale, out=rows))
        return torch.addcmul(self._bias, product, scale, out=product)

    def _product(self, levels: Tensor) -> Tensor:
        # By way of int16, because torch has no vector code for float to uint8.
        return torch.ops.onednn.qlinear_pointwise.default(
            levels.short().byte(), 1.0, 0, *self._weights, 1.0, 0, torch.float32, "none", [], ""
        )


def with_int8(network: TileNetwork, layers: Weights) -> TileNetwork:
    """A twin that runs these layers in int8. It shares the other weights, and can't be trained."""
    twin = build_network(network.spec, network.state_dict())
    for name in {key.rpartition(".")[0] for key in layers}:
        twin.set_submodule(name, Int8Linear(*(layers[f"{name}.{part}"] for part in STORED_NAMES)))
    return twin.requires_grad_(False)
