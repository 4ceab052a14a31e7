"""What every network that runs on tiles can do, for owner and server alike."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from veilvit_shared.nn.hardware import Hardware
from veilvit_shared.protocol.messages import NetworkSpec, Recipe

Weights = dict[str, Tensor]
Features = NDArray[np.float32]  # (images, width): what the head reads
Logits = NDArray[np.float32]


def scale(tiles: Tensor) -> Tensor:
    """The one fixed scaling. It is blind to channels, so it commutes with the pixel shuffle."""
    return tiles / 127.5 - 1


def tiles_at(tiles: NDArray[np.uint8], places: NDArray[np.intp] | None = None) -> NDArray[np.uint8]:
    """All the tiles, or those at `places` (images, some tiles)."""
    return tiles if places is None else tiles[np.arange(len(tiles))[:, None], places]


def in_sets(tiles: NDArray[np.uint8], size: int | None) -> NDArray[np.uint8]:
    """Each image's tiles dealt into equal sets, as (images × sets, size, values)."""
    if size is None:
        return tiles
    places = np.arange(math.ceil(tiles.shape[1] / size) * size) % tiles.shape[1]
    return tiles[:, places].reshape(-1, size, tiles.shape[2])


def on_a_grid(tiles: Tensor) -> Tensor:
    """(images, tiles, values) side by side in reading order, as (images, 3, rows, columns)."""
    grid, side = math.isqrt(tiles.shape[1]), math.isqrt(tiles.shape[2] // 3)
    cells = tiles.reshape(-1, grid, grid, 3, side, side)
    return cells.permute(0, 3, 1, 4, 2, 5).reshape(-1, 3, grid * side, grid * side)


class TileNetwork(nn.Module, ABC):
    """An embedding, transformer layers and a head. Its weights have timm's names."""

    head: nn.Linear
    prefix_tokens = 0  # the class token and any registers

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, tiles: Tensor, places: Tensor | None = None) -> Tensor:
        return self.head(self.features(tiles, places))

    def features(self, tiles: Tensor, places: Tensor | None = None) -> Tensor:
        return self.pooled_tokens(self.run(self.embed(tiles, places))).mean(dim=1)

    @abstractmethod
    def embed(self, tiles: Tensor, places: Tensor | None = None) -> Tensor:
        """Scaled tiles (images, tiles, values) to tokens.

        Where only some tiles are given, `places` (images, tiles) says which they are.
        """

    @abstractmethod
    def run(self, tokens: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        """Pass tokens through a range of the layers."""

    @abstractmethod
    def pooled_tokens(self, tokens: Tensor) -> Tensor:
        """Those of the last layer's tokens whose mean the head reads: (images, some, width)."""

    @abstractmethod
    def layer_names(self) -> list[str]:
        """In the order in which they run."""

    def tiles_kept(self, share: float) -> int:
        """How many tiles a training step uses, to use about this share."""
        return math.ceil(share * self.spec.tiles)

    def set_size(self, recipe: Recipe) -> int | None:
        return self.tiles_kept(recipe.tile_keep) if recipe.answer_in_sets else None

    def timm_model(self) -> Any:
        """With shapes but no values."""
        spec, arguments = self.spec, self.spec.geometry.timm_arguments()
        with torch.device("meta"):
            return timm.create_model(
                spec.architecture, num_classes=spec.classes, weight_init="skip", **arguments
            )

    def from_timm(self, weights: Weights) -> Weights:
        """timm's weights as this network takes them, with a blank head."""
        head = self.blank_head()
        return {name: weights[name] for name in self.state_dict() if name not in head} | head

    def blank_head(self) -> Weights:
        return {f"head.{name}": torch.zeros(t.shape) for name, t in self.head.named_parameters()}

    def for_timm(self, weights: Weights) -> tuple[Weights, dict[str, Any]]:
        """This network's weights as timm takes them, and the arguments that build its model."""
        return weights, self.spec.geometry.timm_arguments()

    def take(self, weights: Mapping[str, Tensor]) -> None:
        """Use these weights, without copying them."""
        self.load_state_dict(weights, assign=True)

    def logits(
        self, tiles: NDArray[np.uint8], hardware: Hardware, set_size: int | None = None
    ) -> Logits:
        return self.logits_from(self.query_features(tiles, hardware, set_size))

    @torch.inference_mode()
    def query_features(
        self, tiles: NDArray[np.uint8], hardware: Hardware, set_size: int | None = None
    ) -> Features:
        """As a mean over `in_sets`."""
        with hardware.autocast():
            found = self.features(
                scale(torch.tensor(in_sets(tiles, set_size), device=hardware.device))
            )
        return found.float().unflatten(0, (len(tiles), -1)).mean(dim=1).cpu().numpy()

    @torch.inference_mode()
    def logits_from(self, features: Features) -> Logits:
        """In fp32, since bf16 would round classes to a tie."""
        return self.head(torch.tensor(features, device=self.head.weight.device)).cpu().numpy()
