"""What a thief might do to a model's weights."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from veilvit_shared.nn.network import TileNetwork, Weights


def pruned(weights: Weights, share: float) -> Weights:
    """The smallest weights of each layer become zero."""
    return _each_layer(weights, lambda w: w * (w.abs() > w.abs().flatten().quantile(share)))


def pruned_below(weights: Weights, size: float) -> Weights:
    return _each_layer(weights, lambda w: w * (w.abs() >= size))


def in_int8(weights: Weights) -> Weights:
    def rounded(weight: Tensor) -> Tensor:
        rows = weight.flatten(1)
        scales = rows.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / 127
        return ((rows / scales).round() * scales).view(weight.shape)

    return _each_layer(weights, rounded)


def in_bf16(weights: Weights) -> Weights:
    return {name: tensor.bfloat16().to(tensor.dtype) for name, tensor in weights.items()}


def noisy(weights: Weights, share: float) -> Weights:
    """With noise of this share of each layer's spread."""
    random = torch.Generator().manual_seed(0)
    return _each_layer(
        weights, lambda w: w + share * w.std() * torch.randn(w.shape, generator=random)
    )


def shrunk(weights: Weights, public: Weights, layers: Iterable[str], share: float) -> Weights:
    """These layers keep only this share of their change from the public ones."""
    return weights | {name: public[name].lerp(weights[name], share) for name in layers}


def of_low_rank(weights: Weights, public: Weights, layers: Iterable[str], rank: int) -> Weights:
    """These layers keep only the first singular vectors of their change from the public ones."""

    def cut(name: str) -> Tensor:
        change = (weights[name] - public[name]).flatten(1)
        left, values, right = torch.linalg.svd(change, full_matrices=False)
        return public[name] + ((left * values)[:, :rank] @ right[:rank]).view_as(public[name])

    return weights | {name: cut(name) for name in layers}


def randomised(weights: Weights) -> Weights:
    random = torch.Generator().manual_seed(0)
    return {
        name: t.std() * torch.randn(t.shape, generator=random) if t.ndim > 1 else t
        for name, t in weights.items()
    }


def with_new_head(weights: Weights, classes: int) -> Weights:
    head = randomised({"head.weight": weights["head.weight"][:1].repeat(classes, 1)})
    return weights | head | {"head.bias": torch.zeros(classes)}


def reordered(network: TileNetwork) -> Weights:
    """Hidden units and attention heads change places, and the answers stay the same."""
    weights = {name: tensor.cpu() for name, tensor in network.state_dict().items()}
    random = torch.Generator().manual_seed(0)

    def move(order: Tensor, dim: int, *prefixes: str) -> None:
        for name, tensor in weights.items():
            if name.startswith(prefixes) and tensor.ndim > dim:
                weights[name] = tensor.index_select(dim, order)

    for path, module in network.named_modules():
        if hasattr(module, "qkv"):
            width = len(weights[f"{path}.proj.bias"])
            heads = torch.randperm(int(module.num_heads), generator=random)
            order = torch.arange(width).view(len(heads), -1)[heads].flatten()
            move(torch.cat([order + part * width for part in range(3)]), 0, f"{path}.qkv.")
            move(order, 1, f"{path}.proj.")
            move(heads, 1, f"{path}.relative_position_bias_table")
        for first, second in (("fc1", "fc2"), ("conv1", "conv2")):
            if hasattr(module, second):
                order = torch.randperm(len(weights[f"{path}.{first}.weight"]), generator=random)
                move(order, 0, f"{path}.{first}.", f"{path}.bn1.")
                move(order, 1, f"{path}.{second}.")
    return weights


def _each_layer(weights: Weights, change: Callable[[Tensor], Tensor]) -> Weights:
    return {
        name: change(tensor) if name.endswith("weight") and tensor.ndim > 1 else tensor
        for name, tensor in weights.items()
    }
