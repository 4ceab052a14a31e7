"""The network that runs on tiles, for owner and server alike. Its weights have timm's names."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn import functional

from veilvit_shared.backbones import ARCHITECTURES
from veilvit_shared.hardware import Hardware
from veilvit_shared.merging import merge
from veilvit_shared.messages import NetworkSpec

Weights = dict[str, Tensor]
Logits = NDArray[np.float32]


def scale(tiles: Tensor) -> Tensor:
    """The one fixed scaling. It is blind to channels, so it commutes with the pixel shuffle."""
    return tiles / 127.5 - 1


class TileNetwork(nn.Module):
    def __init__(self, spec: NetworkSpec, weights: Mapping[str, Tensor] | None = None) -> None:
        """Take over `weights` without copying them. With none, there are only shapes."""
        super().__init__()
        self.spec = spec
        with torch.device("meta"):
            vit = timm.create_model(
                spec.architecture,
                num_classes=spec.classes,
                img_size=ARCHITECTURES[spec.architecture].image_size,
                weight_init="skip",
            )
            assert isinstance(vit, timm.models.VisionTransformer)
            self.prefix_rows = 0 if vit.no_embed_class else vit.num_prefix_tokens
            rows = self.prefix_rows + (spec.tiles if spec.positions == "per_tile" else 1)
            self.pos_embed = nn.Parameter(torch.empty(1, rows, vit.embed_dim))
        self.prefix_tokens: int = vit.num_prefix_tokens
        # For some blocks, how many of the tiles' tokens go on from there. The likest are merged.
        self.thinning: Mapping[int, int] = {}
        self.cls_token = vit.cls_token
        self.reg_token = vit.reg_token
        self.patch_embed = vit.patch_embed
        self.blocks = vit.blocks
        self.norm = vit.norm
        self.head = vit.head
        if weights is not None:
            self.load_state_dict(weights, assign=True)

    def forward(self, tiles: Tensor) -> Tensor:
        return self.head(self.pool(self.run(self.embed(tiles))))

    def embed(self, tiles: Tensor, places: Tensor | None = None) -> Tensor:
        """Scaled tiles (images, tiles, values) to tokens, after the class token and its kin.

        Where only some tiles are given, `places` (images, tiles) says which they are.
        """
        projection = self.patch_embed.proj
        positions = self.pos_embed[0, self.prefix_rows :]
        if places is not None and self.spec.positions == "per_tile":
            positions = functional.embedding(places, positions)
        tokens = functional.linear(tiles, projection.weight.flatten(1), projection.bias) + positions
        prefix = torch.cat([t for t in (self.cls_token, self.reg_token) if t is not None], dim=1)
        if self.prefix_rows:
            prefix = prefix + self.pos_embed[:, : self.prefix_rows]
        return torch.cat([prefix.expand(len(tiles), -1, -1), tokens], dim=1)

    def run(self, tokens: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        """Pass tokens through a range of the blocks."""
        sizes = None  # how many tiles each token stands for, once any are merged
        for number in range(self.spec.depth)[start:stop]:
            block: Any = self.blocks[number]
            only_class = number == self.spec.depth - 1 and self.spec.pooling == "token"
            tokens, keys = _attend(block, tokens, sizes, only_class)
            if number in self.thinning and not only_class:
                count = tokens.shape[1] - self.prefix_tokens - self.thinning[number]
                tokens, sizes = merge(tokens, sizes, keys.mean(dim=1), self.prefix_tokens, count)
            tokens = tokens + block.ls2(block.mlp(block.norm2(tokens)))
        return tokens

    def pool(self, tokens: Tensor) -> Tensor:
        """The last block's tokens to (images, width)."""
        if self.spec.pooling == "token":
            return self.norm(tokens[:, 0])
        return self.norm(tokens[:, self.prefix_tokens :]).mean(dim=1)

    def logits(self, tiles: NDArray[np.uint8], hardware: Hardware) -> Logits:
        with torch.inference_mode(), hardware.autocast():
            return self(scale(torch.tensor(tiles, device=hardware.device))).float().cpu().numpy()


def _attend(
    block: Any, tokens: Tensor, sizes: Tensor | None, only_class: bool
) -> tuple[Tensor, Tensor]:
    """The first half of timm's block, and its keys (images, heads, tokens, width)."""
    attention = block.attn
    projected = attention.qkv(block.norm1(tokens)).unflatten(2, (3, attention.num_heads, -1))
    queries, keys, values = projected.permute(2, 0, 3, 1, 4)
    if only_class:
        tokens, queries = tokens[:, :1], queries[:, :, :1]
    weights = None if sizes is None else sizes.log().mT[:, None].to(queries.dtype)
    mixed = functional.scaled_dot_product_attention(queries, keys, values, weights)
    return tokens + block.ls1(attention.proj(mixed.transpose(1, 2).flatten(2))), keys


@functools.lru_cache(maxsize=256)
def weights_bytes(spec: NetworkSpec) -> int:
    """The most that a file of this network's weights can take, with its header."""
    return sum(tensor.nbytes for tensor in TileNetwork(spec).parameters()) + 2**20


def weights_problem(spec: NetworkSpec, path: Path) -> str | None:
    """Why a file is not this network's weights, if it is not. It reads one tensor at a time."""
    expected = TileNetwork(spec).state_dict()
    try:
        with safe_open(path, framework="pt") as file:
            if odd := set(file.keys()) ^ set(expected):
                return f"tensor {min(odd)[:100]!r} is missing or unexpected"
            for name, like in expected.items():
                found = file.get_slice(name)
                if (found.get_dtype(), found.get_shape()) != ("F32", list(like.shape)):
                    return f"tensor {name!r} must be F32 of shape {list(like.shape)}"
                if not file.get_tensor(name).isfinite().all():
                    return f"tensor {name!r} has values that are not finite"
    except SafetensorError:
        return "it is not a safetensors file"
    return None
