"""Merging an image's likest tokens, after Bolya et al., "Token Merging: Your ViT But Faster"."""

import torch
from torch import Tensor
from torch.nn import functional


def merge(
    tokens: Tensor, sizes: Tensor | None, keys: Tensor, prefix: int, count: int
) -> tuple[Tensor, Tensor]:
    """Fold `count` tokens, at most half, into others. The first `prefix` are left alone.

    Every second token looks for its match among the rest, and the best matched go. `sizes`
    (images, tokens, 1) says how many tiles each token stands for.
    """
    sizes = torch.ones_like(tokens[..., :1]) if sizes is None else sizes
    directions = functional.normalize(keys[:, prefix:].detach(), dim=2)
    likeness, match = (directions[:, 1::2] @ directions[:, ::2].mT).max(dim=2)
    going, staying = likeness.argsort(dim=1, descending=True).tensor_split([max(count, 0)], dim=1)
    rows = torch.arange(len(tokens), device=tokens.device)[:, None]
    weighted = torch.cat([tokens * sizes, sizes], dim=2)
    targets, sources = weighted[:, prefix::2], weighted[:, prefix + 1 :: 2]
    into = match[rows, going, None].expand(-1, -1, weighted.shape[2])
    targets = targets.scatter_add(1, into, sources[rows, going])
    merged = torch.cat([weighted[:, :prefix], targets, sources[rows, staying]], dim=1)
    return merged[..., :-1] / merged[..., -1:], merged[..., -1:]
