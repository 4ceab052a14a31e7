"""Labelled images as the training loop reads them: as tokens, a batch at a time."""

import math
import os
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from veilvit_shared.hardware import Hardware
from veilvit_shared.network import TileNetwork, scale

Indices = NDArray[np.intp]


class TileSource(Protocol):
    """An array of (images, tiles, values), or a file that is indexed like one."""

    def __getitem__(self, images: Indices, /) -> NDArray[np.uint8]: ...


class Examples(NamedTuple):
    tiles: TileSource
    labels: NDArray[np.int64]


def pieces(images: Indices, most: int) -> Iterator[Indices]:
    return (images[start : start + most] for start in range(0, len(images), most))


def class_by_class(labels: NDArray[np.int64]) -> Indices:
    """An order in which the classes take turns."""
    grouped = labels.argsort(kind="stable")
    ranks = np.arange(len(labels)) - np.searchsorted(labels[grouped], labels[grouped])
    return grouped[ranks.argsort(kind="stable")]


class RowFile:
    """An array on disk. Unlike a memory map, it adds nothing to the process's memory."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self._file, self._shape, self._dtype = file, shape, np.dtype(dtype)
        self._row_bytes = math.prod(shape) * self._dtype.itemsize

    def __getitem__(self, numbers: Indices) -> NDArray[Any]:
        rows = np.empty((len(numbers), *self._shape), self._dtype)
        for row, number in zip(rows, numbers, strict=True):
            os.preadv(self._file.fileno(), [row.data], number * self._row_bytes)
        return rows

    def __setitem__(self, numbers: Indices, rows: NDArray[Any]) -> None:
        for row, number in zip(rows, numbers, strict=True):
            self._file.seek(number * self._row_bytes)
            self._file.write(row.data)
        self._file.flush()


class Tokens:
    """What the first trained block is given for each image.

    Uploaded images never change, so what frozen blocks make of them is kept in `cache`.
    """

    def __init__(
        self,
        examples: Examples,
        network: TileNetwork,
        frozen_blocks: int,
        hardware: Hardware,
        cache: IO[bytes] | None,
    ) -> None:
        self.labels = torch.tensor(examples.labels, device=hardware.device)
        self._tiles, self._network, self._frozen = examples.tiles, network, frozen_blocks
        self._device, self._batch = hardware.device, hardware.query_batch
        shape = (network.prefix_tokens + network.spec.tiles, network.head.in_features)
        self._cache = RowFile(cache, shape, np.int16) if cache else None
        self._cached = np.zeros(len(examples.labels), bool)

    def __call__(self, images: Indices, places: Indices | None = None) -> Tensor:
        """With `places` (images, some tiles), only those tiles' tokens and the prefix."""
        rows = np.arange(len(images))[:, None]
        if not self._frozen:
            if places is None:
                return self._network.embed(self._scaled(self._tiles[images]))
            tiles = self._scaled(self._tiles[images][rows, places])
            return self._network.embed(tiles, torch.tensor(places, device=self._device))
        tokens, prefix = self._frozen_output(images), self._network.prefix_tokens
        if places is None:
            return tokens
        some = tokens[torch.from_numpy(rows), torch.from_numpy(prefix + places)]
        return torch.cat([tokens[:, :prefix], some], dim=1)

    def _frozen_output(self, images: Indices) -> Tensor:
        if self._cache is None:
            return self._through_frozen_blocks(images)
        for new in pieces(images[~self._cached[images]], self._batch):
            self._cache[new] = self._through_frozen_blocks(new).bfloat16().view(torch.int16).numpy()
            self._cached[new] = True
        return torch.from_numpy(self._cache[images]).view(torch.bfloat16).float()

    @torch.no_grad()
    def _through_frozen_blocks(self, images: Indices) -> Tensor:
        embedded = self._network.embed(self._scaled(self._tiles[images]))
        return self._network.run(embedded, stop=self._frozen)

    def _scaled(self, tiles: NDArray[np.uint8]) -> Tensor:
        return scale(torch.from_numpy(tiles).to(self._device))
