"""Labelled images as the training loop reads them, a batch at a time."""

import math
import os
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Indices = NDArray[np.intp]
Tiles = NDArray[np.uint8]  # (images, tiles, values)


class TileSource(Protocol):
    """An array of (images, tiles, values), or a file that is indexed like one."""

    def __getitem__(self, images: Indices, /) -> Tiles: ...


class Examples(NamedTuple):
    tiles: TileSource
    labels: NDArray[np.int64]


def pieces(images: Indices, most: int) -> Iterator[Indices]:
    return (images[start : start + most] for start in range(0, len(images), most))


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


def class_by_class(labels: ArrayLike) -> NDArray[np.intp]:
    """An order in which the classes take turns, so that any first part of it is balanced."""
    numbers = np.asarray(labels)
    grouped = numbers.argsort(kind="stable")
    ranks = np.arange(len(numbers)) - np.searchsorted(numbers[grouped], numbers[grouped])
    return grouped[ranks.argsort(kind="stable")]
