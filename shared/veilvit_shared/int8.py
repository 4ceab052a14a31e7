"""Linear layers in 8-bit integers, on x86 processors.

Each token is scaled by its own range, so an answer never depends on the rest of its batch.
"""

import torch
from torch import Tensor, nn

from veilvit_shared.network import TileNetwork

# Without VNNI, two products are summed in 16 bits, which larger weights would overflow.
_LARGEST_WEIGHT = 64


class Int8Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        self._steps = weight.abs().amax(dim=1).clamp(min=1e-12) / _LARGEST_WEIGHT
        whole = (weight / self._steps[:, None]).round()
        self._packed = torch.ops.onednn.qlinear_prepack(whole.to(torch.int8), None)
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        self._offsets = torch.stack([whole.sum(dim=1) * self._steps, linear.bias.detach()])

    def forward(self, tokens: Tensor) -> Tensor:
        rows = tokens.flatten(0, -2).float()
        least = rows.amin(dim=1, keepdim=True)
        step = (rows.amax(dim=1, keepdim=True) - least).clamp_(min=1e-6) / 255
        # By way of int16, because torch has no vector code for float to uint8.
        levels = torch.addcmul(0.5 - least / step, rows, 1 / step).short().byte()
        weights = (self._packed, self._steps, self._zeros, None)
        product = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, *weights, 1.0, 0, torch.float32, "none", [], ""
        )
        product.mul_(step).addmm_(torch.cat([least, torch.ones_like(least)], dim=1), self._offsets)
        return product.unflatten(0, tokens.shape[:-1])


def quantised(network: TileNetwork, blocks: int | None = None) -> TileNetwork:
    """A twin whose first blocks run in int8. It shares all other weights, and can't be trained."""
    twin = TileNetwork(network.spec, network.state_dict())
    for parent in list(twin.blocks[:blocks].modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, Int8Linear(child))
    return twin.requires_grad_(False)
