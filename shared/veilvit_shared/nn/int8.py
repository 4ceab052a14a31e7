"""Linear layers in 8-bit integers, on x86 processors, and rounding a network's weights for them.

A scale is either fixed or a token's own, so an answer never depends on the rest of its batch.
Loud inputs are evened out against their weights, as in SmoothQuant (Xiao et al.), and each
rounding error is made up for by the weights that are rounded later, as in GPTQ (Frantar et al.).
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.network import TileNetwork, Weights, scale

# `Int8Linear`'s parts in order, under the names that stored files give them.
STORED_NAMES = ("whole", "steps", "bias", "gains", "shifts", "zero", "per_token")
TOP_LEVEL = 255
# Without VNNI, two products are summed in 16 bits, which larger weights would overflow.
_LARGEST_WEIGHT = 64
_EVENING = 0.35
_DAMPING = 0.05
_CLASS_TOKEN_WEIGHT = 20  # it is unlike the tiles, and the answer may be read from it alone
_COLUMNS_AT_A_TIME = 64
_AFTER_A_NORM = ("qkv", "fc1")  # their tokens are alike in size, so one scale serves all


class Int8Linear(nn.Module):
    """(tokens × gains + shifts) @ (quantised weights × scales).T + bias.

    The first bracket is rounded to levels that count from `zero`. If `per_token`, each token is
    stretched to fill them.
    """

    def __init__(self, *parts: Tensor) -> None:
        super().__init__()
        quantised, scales, bias, gains, shifts, zero, per_token = parts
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


@torch.no_grad()
def quantise(
    network: TileNetwork,
    sample: NDArray[np.uint8],
    depth: int | None = None,
    done: Weights | None = None,
) -> Weights:
    """The linear layers of the first `depth` transformer layers. Those in `done` are kept."""
    layers = dict(done or {})
    tokens = network.embed(scale(torch.tensor(sample)))
    for number, path in enumerate(network.layer_names()[:depth]):
        hooks = []
        for name, layer in network.get_submodule(path).named_modules(prefix=path):

            def watch(linear: nn.Linear, inputs: tuple[Tensor], name: str = name) -> None:
                per_token = not name.endswith(_AFTER_A_NORM)
                parts = quantise_layer(linear, inputs[0], per_token, bool(network.prefix_tokens))
                layers.update(zip((f"{name}.{part}" for part in STORED_NAMES), parts, strict=True))

            if isinstance(layer, nn.Linear) and f"{name}.bias" not in layers:
                hooks.append(layer.register_forward_pre_hook(watch))
        try:
            tokens = network.run(tokens, number, number + 1)
        finally:
            for hook in hooks:
                hook.remove()
    return layers


@torch.no_grad()
def quantise_layer(
    linear: nn.Linear, inputs: Tensor, per_token: bool, class_token: bool = True
) -> tuple[Tensor, ...]:
    """`Int8Linear`'s arguments, for a layer that gets (images, tokens, width) like these."""
    extra = inputs[:, 0].repeat(_CLASS_TOKEN_WEIGHT * class_token, 1)
    inputs = torch.cat([inputs.flatten(0, 1), extra])
    mean = inputs.mean(dim=0)
    spreads = (inputs.std(dim=0, correction=0), linear.weight.square().mean(dim=0).sqrt())
    # With a floor, since an input that is quiet here may be loud in the next image.
    loudness, strength = (spread + 0.1 * spread.mean() + 1e-9 for spread in spreads)
    gains = strength ** (1 - _EVENING) / loudness**_EVENING
    rows = (inputs - mean) * gains
    below, above = rows.amin(dim=1).clamp(max=-1e-6), rows.amax(dim=1).clamp(min=1e-6)
    if not per_token:
        below, above = below.min(), above.max()
        gains = gains * TOP_LEVEL / (above - below)
    weight = linear.weight / gains
    scales = weight.abs().amax(dim=1).clamp(min=1e-12) / _LARGEST_WEIGHT
    quantised, bias = _rounded(weight / scales[:, None], rows), linear.weight @ mean + linear.bias
    zero = (TOP_LEVEL * below / (below - above)).median().round().clamp(1, TOP_LEVEL - 1)
    return quantised, scales, bias, gains, -mean * gains, zero, torch.tensor(per_token)


def _rounded(weight: Tensor, inputs: Tensor) -> Tensor:
    covariance = inputs.T @ inputs
    covariance.diagonal().add_(_DAMPING * covariance.diagonal().mean() + 1e-9)
    factor = torch.linalg.cholesky_ex(covariance)[0]
    # Columns are rounded last to first. Row i says how much of their errors column i takes over.
    shares = (factor / factor.diagonal()).T.contiguous().nan_to_num_()
    exact = weight.T.contiguous()
    errors = torch.zeros_like(exact)
    for end in range(len(exact), 0, -_COLUMNS_AT_A_TIME):
        start = max(end - _COLUMNS_AT_A_TIME, 0)
        aims = torch.addmm(exact[start:end], shares[start:end, end:], errors[end:])
        for i in reversed(range(start, end)):
            aim = torch.addmv(aims[i - start], errors[i + 1 : end].T, shares[i, i + 1 : end])
            torch.sub(
                exact[i], aim.round_().clamp_(-_LARGEST_WEIGHT, _LARGEST_WEIGHT), out=errors[i]
            )
    return (exact - errors).T.round().to(torch.int8).contiguous()
