"""Linear layers in 8-bit integers, on x86 processors. `quantising` prepares their weights.

Each token is scaled by its own range, so an answer never depends on the rest of its batch.
"""

import torch
from torch import Tensor, nn

from veilvit_shared.architectures import build_network
from veilvit_shared.network import TileNetwork, Weights

_PARTS = ("whole", "steps", "bias", "gains", "shifts")


class Int8Linear(nn.Module):
    """(tokens × gains + shifts) @ (whole × steps).T + bias."""

    def __init__(
        self, whole: Tensor, steps: Tensor, bias: Tensor, gains: Tensor, shifts: Tensor
    ) -> None:
        super().__init__()
        packed = torch.ops.onednn.qlinear_prepack(whole, None)
        self._weights = (packed, steps, torch.zeros(len(whole), dtype=torch.long), None)
        self._offsets = torch.stack([whole.sum(dim=1) * steps, bias])
        self._gains, self._shifts = gains, shifts

    def forward(self, tokens: Tensor) -> Tensor:
        rows = torch.addcmul(self._shifts, tokens.flatten(0, -2), self._gains)
        least = rows.amin(dim=1, keepdim=True)
        step = (rows.amax(dim=1, keepdim=True) - least).clamp_(min=1e-6) / 255
        # By way of int16, because torch has no vector code for float to uint8.
        levels = rows.mul_(1 / step).add_(0.5 - least / step).short().byte()
        product = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, *self._weights, 1.0, 0, torch.float32, "none", [], ""
        )
        product.mul_(step).addmm_(torch.cat([least, torch.ones_like(least)], dim=1), self._offsets)
        return product.unflatten(0, tokens.shape[:-1])


def with_int8(network: TileNetwork, layers: Weights) -> TileNetwork:
    """A twin that runs these layers in int8. It shares the other weights, and can't be trained."""
    twin = build_network(network.spec, network.state_dict())
    for name in {key.rpartition(".")[0] for key in layers}:
        twin.set_submodule(name, Int8Linear(**{part: layers[f"{name}.{part}"] for part in _PARTS}))
    return twin.requires_grad_(False)
