"""A Vision Transformer on tiles, one token for each."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from veilvit_shared.nn.network import TileNetwork, Weights
from veilvit_shared.protocol.messages import NetworkSpec


class Vit(TileNetwork):
    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        vit = self.timm_model()
        self.prefix_rows: int = 0 if vit.no_embed_class else vit.num_prefix_tokens
        rows = self.prefix_rows + (1 if spec.positions == "shared" else spec.tiles)
        self.pos_embed = nn.Parameter(torch.empty(1, rows, vit.embed_dim, device="meta"))
        self.prefix_tokens = vit.num_prefix_tokens
        self.cls_token = vit.cls_token
        self.reg_token = vit.reg_token
        self.patch_embed = vit.patch_embed
        self.blocks = vit.blocks
        self.norm = vit.norm
        self.head = vit.head

    def embed(self, tiles: Tensor, places: Tensor | None = None) -> Tensor:
        """Its tokens are (images, the prefix and then the tiles, width)."""
        projection = self.patch_embed.proj
        positions = self.pos_embed[0, self.prefix_rows :]
        if places is not None and self.spec.ordered:
            positions = functional.embedding(places, positions)
        else:
            positions = positions[: tiles.shape[1]]
        tokens = functional.linear(tiles, projection.weight.flatten(1), projection.bias) + positions
        prefix = torch.cat([t for t in (self.cls_token, self.reg_token) if t is not None], dim=1)
        if self.prefix_rows:
            prefix = prefix + self.pos_embed[:, : self.prefix_rows]
        return torch.cat([prefix.expand(len(tiles), -1, -1), tokens], dim=1)

    def run(self, tokens: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        for number in range(self.spec.depth)[start:stop]:
            layer: Any = self.blocks[number]
            only_class = number == self.spec.depth - 1 and self.spec.pooling == "token"
            tokens = _attend(layer, tokens, only_class)
            tokens = tokens + layer.ls2(layer.mlp(layer.norm2(tokens)))
        return tokens

    def pooled_tokens(self, tokens: Tensor) -> Tensor:
        if self.spec.pooling == "token":
            return self.norm(tokens[:, :1])
        return self.norm(tokens[:, self.prefix_tokens :])

    def layer_names(self) -> list[str]:
        return [f"blocks.{number}" for number in range(self.spec.depth)]

    def from_timm(self, weights: Weights) -> Weights:
        """Arbitrary positions run from the centre outwards, so that any first few lie together.

        They say nothing of the photo. But with one row for all tiles, the pretrained heads that
        attend by position would have nothing to go by, which costs accuracy.
        """
        prefix, rows = weights["pos_embed"].tensor_split([self.prefix_rows], dim=1)
        if self.spec.positions == "shared":
            rows = rows.mean(dim=1, keepdim=True)
        elif self.spec.positions == "arbitrary":
            offsets = (torch.arange(grid := self.spec.geometry.grid) - (grid - 1) / 2).abs()
            rings = torch.maximum(offsets[:, None], offsets).flatten()
            rows = rows[:, rings.argsort(stable=True)[: self.spec.tiles]]
        return super().from_timm(weights | {"pos_embed": torch.cat([prefix, rows], dim=1)})

    def for_timm(self, weights: Weights) -> tuple[Weights, dict[str, Any]]:
        spec = self.spec
        prefix, rows = weights["pos_embed"].tensor_split([self.prefix_rows], dim=1)
        positions = torch.cat([prefix, rows.expand(-1, spec.tiles, -1)], dim=1)
        return weights | {"pos_embed": positions}, {
            "patch_size": spec.geometry.patch,
            "img_size": math.isqrt(spec.tiles) * spec.geometry.tile,
            "global_pool": {"token": "token", "mean": "avg"}[spec.pooling],
            "fc_norm": False,
        }


def _attend(layer: Any, tokens: Tensor, only_class: bool) -> Tensor:
    """The first half of timm's transformer layer."""
    attention = layer.attn
    projected = attention.qkv(layer.norm1(tokens)).unflatten(2, (3, attention.num_heads, -1))
    heads = projected.permute(2, 0, 3, 1, 4)
    # On a processor, the fused kernel gains nothing from bf16.
    unfused = tokens.is_cpu and torch.is_autocast_enabled("cpu")
    if unfused:
        heads = heads.to(torch.bfloat16, copy=True, memory_format=torch.contiguous_format)
    queries, keys, values = heads
    if only_class:
        tokens, queries = tokens[:, :1], queries[:, :, :1]
    if unfused:
        mixed = (attention.scale * queries @ keys.mT).softmax(dim=-1) @ values
    else:
        mixed = functional.scaled_dot_product_attention(queries, keys, values)
    return tokens + layer.ls1(attention.proj(mixed.transpose(1, 2).flatten(2)))
