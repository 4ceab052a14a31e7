"""Running a model in the way that `fast_path` chose: whole, or first at a glance."""

import dataclasses

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from veilvit_shared.nn.hardware import Hardware
from veilvit_shared.nn.int8 import with_int8
from veilvit_shared.nn.network import Logits, TileNetwork, Weights
from veilvit_shared.protocol.messages import ServedPrecision, Serving
from veilvit_shared.training.examples import Indices


class Pass:
    """A network in one precision. What this machine lacks of that, it does in fp32."""

    def __init__(
        self, network: TileNetwork, int8: Weights, precision: ServedPrecision, hardware: Hardware
    ) -> None:
        usable = "int8" in precision and hardware.int8
        self._network = with_int8(network, int8 if usable else {})
        self._hardware = dataclasses.replace(hardware, bf16="bf16" in precision and hardware.bf16)
        for name, layer in list(self._network.named_modules()):
            if isinstance(layer, nn.Linear) and layer is not self._network.head:
                self._network.set_submodule(name, _at_its_fastest(layer, self._hardware))
        self._network.to(hardware.device)

    def __call__(
        self, tiles: NDArray[np.uint8], seen: int | None = None, set_size: int | None = None
    ) -> Logits:
        """With `seen`, a glance at that many tiles."""
        places = None if seen is None or seen == tiles.shape[1] else places_to_see(tiles, seen)
        return self._network.logits(tiles, self._hardware, places, set_size)


class Runner:
    def __init__(
        self, network: TileNetwork, int8: Weights, serving: Serving, hardware: Hardware
    ) -> None:
        self._set_size = serving.set_size
        self._glances = [] if hardware.exact else serving.glances
        self._fastest = self._whole = Pass(network, int8, serving.precision, hardware)
        if self._glances and serving.fastest != serving.precision:
            self._fastest = Pass(network, int8, serving.fastest, hardware)

    def __call__(self, tiles: NDArray[np.uint8], taken: int = 0) -> Logits:
        """`taken` glances have left these images unclear."""
        if taken == len(self._glances):
            return self._whole(tiles, None, self._set_size)
        glance = self._glances[taken]
        logits = self._fastest(tiles, glance.tiles, self._set_size)
        if (unclear := leads(logits) <= glance.least_lead).any():
            logits[unclear] = self(tiles[unclear], taken + 1)
        return logits


class _OneDnnLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, rows: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(rows, self.weight, self.bias, "none", [], "")


def _at_its_fastest(layer: nn.Linear, hardware: Hardware) -> nn.Module:
    if hardware.bf16:
        return layer.bfloat16()  # or autocast would do it for every batch
    # torch's own fp32 leaves AVX-512 unused on AMD's processors.
    wide = hardware.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return _OneDnnLinear(layer) if wide else layer


def places_to_see(tiles: NDArray[np.uint8], count: int) -> Indices:
    """An even sample from each image's darkest tile to its brightest.

    A new key can only swap tiles that tie in both their sum and their sum of squares.
    """
    values = tiles.astype(np.int64)
    by_brightness = np.lexsort((np.einsum("itv,itv->it", values, values), values.sum(axis=2)))
    return np.sort(by_brightness[:, (2 * np.arange(count) + 1) * tiles.shape[1] // (2 * count)])


def leads(logits: Logits) -> Logits:
    """How far each top class is ahead of the second."""
    second, first = np.partition(logits, -2, axis=1)[:, -2:].T
    return first - second
