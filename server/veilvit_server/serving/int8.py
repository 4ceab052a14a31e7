"""Rounding a network's linear layers to 8-bit integers.

A scale is either fixed or a token's own, so an answer never depends on the rest of its batch.
Loud inputs are evened out against their weights, as in SmoothQuant (Xiao et al.), and each
rounding error is made up for by the weights that are rounded later, as in GPTQ (Frantar et al.).
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from veilvit_shared.nn.network import TileNetwork, Weights, scale

TOP_LEVEL = 255
# Without VNNI, two products are summed in 16 bits, which larger weights would overflow.
_LARGEST_WEIGHT = 64
_EVENING = 0.35
_DAMPING = 0.05
_CLASS_TOKEN_WEIGHT = 20  # it is unlike the tiles, and the answer may be read from it alone
_COLUMNS_AT_A_TIME = 64
_AFTER_THE_ACTIVATION = "fc2"  # its tokens differ so much in size that each needs its own scale


class Int8Layer(NamedTuple):
    """(tokens × gains + shifts) @ (whole × steps).T + bias. Stored files have these names.

    The first bracket is rounded to levels that count from `zero`. If `per_token`, each token is
    stretched to fill them.
    """

    whole: Tensor
    steps: Tensor
    bias: Tensor
    gains: Tensor
    shifts: Tensor
    zero: Tensor
    per_token: Tensor


def layers_in(int8: Weights) -> dict[str, Int8Layer]:
    names = {key.rpartition(".")[0] for key in int8}
    return {n: Int8Layer(*(int8[f"{n}.{part}"] for part in Int8Layer._fields)) for n in names}


@torch.no_grad()
def quantise(network: TileNetwork, sample: NDArray[np.uint8]) -> Weights:
    """The linear layers of every transformer layer, for inputs like these tiles."""
    int8, hooks = {}, []
    for path in network.layer_names():
        for name, layer in network.get_submodule(path).named_modules(prefix=path):

            def watch(linear: nn.Linear, inputs: tuple[Tensor], name: str = name) -> None:
                if inputs[0].shape[1] == 1:  # the class token alone: no work, and too few to fit on
                    return
                per_token = name.endswith(_AFTER_THE_ACTIVATION)
                parts = quantise_layer(linear, inputs[0], per_token, bool(network.prefix_tokens))
                int8.update({f"{name}.{part}": value for part, value in parts._asdict().items()})

            if isinstance(layer, nn.Linear):
                hooks.append(layer.register_forward_pre_hook(watch))
    try:
        network.features(scale(torch.tensor(sample)))
    finally:
        for hook in hooks:
            hook.remove()
    return int8


@torch.no_grad()
def quantise_layer(
    linear: nn.Linear, inputs: Tensor, per_token: bool, class_token: bool = True
) -> Int8Layer:
    """For a layer that gets (images, tokens, width) like these."""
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
    return Int8Layer(quantised, scales, bias, gains, -mean * gains, zero, torch.tensor(per_token))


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
