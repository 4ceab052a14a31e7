"""Telling a plainly different network from a file that only hides the marked layers from view."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from veilvit_owner.watermark.restoring import is_matrix
from veilvit_shared.errors import InputError

_LARGE, _LEAST_MATRICES = 4096, 4
_PACKED = (torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.uint64)


def refuse_unless_unrelated(
    suspect: Mapping[str, Tensor], public: Mapping[str, Tensor], marked: list[str], found: int
) -> None:
    """For a suspect in which only `found` of the `marked` layers, under half, were recognised."""
    if all(
        name in suspect and is_matrix(suspect[name]) and suspect[name].shape == public[name].shape
        for name in marked
    ):
        return  # they are all there, and they are someone else's
    large = [tensor for tensor in suspect.values() if tensor.numel() > _LARGE]
    if any(tensor.dtype in _PACKED for tensor in large):
        cause = "its weights are packed into integers"
    elif found or _shares_a_bias(suspect, public):
        cause = "it comes from the same public model, but lacks most of the marked layers"
    elif sum(map(is_matrix, large)) < _LEAST_MATRICES:
        cause = "it holds too few weights to be a network"
    else:
        return
    raise InputError(
        f"The suspect can't be compared: {cause}.",
        "Give the whole model in one safetensors file, in floats or plain int8.",
    )


def _shares_a_bias(suspect: Mapping[str, Tensor], public: Mapping[str, Tensor]) -> bool:
    """Under any name. Biases outlast pruning, rounding and fine-tuning."""
    by_shape = defaultdict(list)
    for name, tensor in public.items():
        if name.endswith("bias"):
            by_shape[tensor.shape].append(_pattern(tensor))
    known = {shape: torch.stack(patterns) for shape, patterns in by_shape.items()}
    return any(
        (known[tensor.shape] @ _pattern(tensor)).max() > 0.7
        for tensor in suspect.values()
        if tensor.shape in known and tensor.is_floating_point()
    )


def _pattern(bias: Tensor) -> Tensor:
    """Only signs, so that one huge value or a common offset can't make two strangers alike."""
    return functional.normalize((bias.float() - bias.float().median()).sign(), dim=0)
