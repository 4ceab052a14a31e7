"""Shards of encrypted images: checked as they arrive, edited, and joined for training."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from veilvit_server.store.storage import Storage
from veilvit_shared.errors import RefusedError
from veilvit_shared.protocol.messages import (
    MAX_CLASSES,
    MAX_SHARD_IMAGES,
    NetworkSpec,
    Split,
)
from veilvit_shared.training.examples import Examples, RowFile


class Counts(NamedTuple):
    images: int
    classes: int


def check_shard(spec: NetworkSpec, shard: Path) -> Counts:
    """One that this network can't learn from is refused. Its labels may be of classes to come."""
    wrong_form = RefusedError(
        f"A shard must be safetensors with only 'tiles', U8 of shape [n, {spec.tiles}, "
        f"{spec.values}], and 'labels', I64 of shape [n], from 0 to {MAX_CLASSES - 1}. "
        f"n is at most {MAX_SHARD_IMAGES}."
    )
    try:
        with safe_open(shard, framework="numpy") as file:
            if sorted(file.keys()) != ["labels", "tiles"]:
                raise wrong_form
            tiles, labels = file.get_slice("tiles"), file.get_slice("labels")
            if (tiles.get_dtype(), labels.get_dtype()) != ("U8", "I64"):
                raise wrong_form
            shape = tiles.get_shape()
            if shape[1:] != [spec.tiles, spec.values] or labels.get_shape() != shape[:1]:
                raise wrong_form
            numbers = file.get_tensor("labels")
    except SafetensorError:
        raise wrong_form from None
    if not (
        0 < len(numbers) <= MAX_SHARD_IMAGES and 0 <= min(numbers) <= max(numbers) < MAX_CLASSES
    ):
        raise wrong_form
    return Counts(len(numbers), int(numbers.max()) + 1)


def edited(shard: bytes, checksum: str, labels: list[int | None]) -> bytes:
    """It names the `checksum` of its source, so that edits of two shards never come out alike."""
    tiles, rows = load(shard)["tiles"], [n for n, label in enumerate(labels) if label is not None]
    if len(labels) != len(tiles) or not rows:
        raise RefusedError(
            f"This shard has {len(tiles)} images.", "Give each a label or null, and keep some."
        )
    kept = np.array([labels[n] for n in rows], np.int64)
    return save({"tiles": tiles[rows], "labels": kept}, {"source": checksum})


@contextmanager
def joined(
    storage: Storage, files: dict[Split, list[str]], spec: NetworkSpec
) -> Iterator[tuple[Examples, Examples]]:
    """The training and the validation examples, in scratch space."""

    def join(split: Split, file: IO[bytes]) -> Examples:
        labels = []
        for name in files[split]:
            tensors = load(b"".join(storage.read(name)))
            file.write(tensors["tiles"].data)
            labels.append(tensors["labels"])
        file.flush()
        return Examples(RowFile(file, (spec.tiles, spec.values), np.uint8), np.concatenate(labels))

    with (
        tempfile.TemporaryFile(dir=storage.scratch) as train,
        tempfile.TemporaryFile(dir=storage.scratch) as validation,
    ):
        yield join("train", train), join("validation", validation)
