"""A Swin Transformer on tiles. It has no position rows, so it reads them laid out on a grid."""

import math
from collections.abc import Mapping
from typing import Any

from timm.models.swin_transformer import WindowAttention, get_relative_position_index
from torch import Tensor

from veilvit_shared.nn.network import TileNetwork, Weights, on_a_grid
from veilvit_shared.protocol.messages import NetworkSpec

_WINDOW = 7


class Swin(TileNetwork):
    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        swin = self.timm_model()
        self.patch_embed = swin.patch_embed
        self.layers = swin.layers
        self.norm = swin.norm
        self.head = swin.head.fc
        self._places = [
            (stage, number)
            for stage, layer in enumerate(self.layers)
            for number in range(len(layer.blocks))
        ]

    def take(self, weights: Mapping[str, Tensor]) -> None:
        super().take(weights)
        for module in self.modules():
            if isinstance(module, WindowAttention):  # no file holds these
                index = get_relative_position_index(*module.window_size)
                module.relative_position_index = index.to(self.head.weight.device)

    def embed(self, tiles: Tensor, places: Tensor | None = None) -> Tensor:
        """Its tokens are (images, rows, columns, width). Fewer tiles make a smaller grid."""
        return self.patch_embed(on_a_grid(tiles))

    def run(self, tokens: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        for stage, number in self._places[start:stop]:
            if number == 0:
                tokens = self._filling_a_window(self.layers[stage].downsample(tokens), stage)
            tokens = self.layers[stage].blocks[number](tokens)
        return tokens

    def pooled_tokens(self, tokens: Tensor) -> Tensor:
        return self.norm(tokens).flatten(1, 2)

    def layer_names(self) -> list[str]:
        return [f"layers.{stage}.blocks.{number}" for stage, number in self._places]

    def tiles_kept(self, share: float) -> int:
        return max(round(math.sqrt(share * self.spec.tiles)), 1) ** 2

    def for_timm(self, weights: Weights) -> tuple[Weights, dict[str, Any]]:
        return super().for_timm({n.replace("head.", "head.fc."): t for n, t in weights.items()})

    def _filling_a_window(self, tokens: Tensor, stage: int) -> Tensor:
        """Repeat the tokens of a training step that has few tiles.

        timm pads a window with blanks. A model that learned among many answers worse among few.
        """
        geometry, side = self.spec.geometry, tokens.shape[1]
        whole = math.isqrt(self.spec.tiles) * geometry.tile // geometry.patch
        wanted = min(math.ceil(whole / 2**stage), _WINDOW)
        if side >= min(wanted, _WINDOW - 1):
            return tokens
        times = math.ceil(wanted / side)
        return tokens.repeat(1, times, times, 1)[:, :wanted, :wanted].contiguous()
