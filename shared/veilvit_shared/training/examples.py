"""Labelled images as the training loop reads them: as tokens, a batch at a time."""

import math
import os
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from veilvit_shared.nn.hardware import Hardware
from veilvit_shared.nn.network import TileNetwork, as_input

Indices = NDArray[np.intp]
_CALIBRATION_IMAGES = 12


class TileSource(Protocol):
    """An array of (images, tiles, values), or a file that is indexed like one."""

    def __getitem__(self, images: Indices, /) -> NDArray[np.uint8]: ...


class Examples(NamedTuple):
    tiles: TileSource
    labels: NDArray[np.int64]

    def calibration_sample(self) -> NDArray[np.uint8]:
        """A few images of as many classes as can be, for `quantise`."""
        return self.tiles[class_by_class(self.labels)[:_CALIBRATION_IMAGES]]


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
    """What the first trained block is given for each image."""

    def __init__(
        self, examples: Examples, network: TileNetwork, frozen_blocks: int, hardware: Hardware
    ) -> None:
        self.labels = torch.tensor(examples.labels, device=hardware.device)
        self._tiles, self._network, self._frozen = examples.tiles, network, frozen_blocks
        self._device = hardware.device

    def __call__(self, images: Indices, places: Indices | None = None) -> Tensor:
        """With `places` (images, some tiles), from those tiles alone."""
        tokens = self._network.embed(*as_input(self._tiles[images], places, self._device))
        return self._network.run(tokens, stop=self._frozen)
