"""Shards of encrypted images: checked as they arrive, and joined on disk for training."""

from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load

from veilvit_shared.errors import RefusedError
from veilvit_shared.protocol.messages import NetworkSpec
from veilvit_shared.training.examples import Examples, RowFile


def count_images(spec: NetworkSpec, shard: Path) -> int:
    """How many images a shard holds. One that this network can't learn from is refused."""
    wrong_form = RefusedError(
        f"A shard must be safetensors with only 'tiles', U8 of shape [n, {spec.tiles}, "
        f"{spec.values}], and 'labels', I64 of shape [n], from 0 to {spec.classes - 1}."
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
    if not (len(numbers) and numbers.min() >= 0 and numbers.max() < spec.classes):
        raise wrong_form
    return len(numbers)


def join(shards: Iterable[bytes], file: IO[bytes], spec: NetworkSpec) -> Examples:
    labels = []
    for shard in shards:
        tensors = load(shard)
        file.write(tensors["tiles"].data)
        labels.append(tensors["labels"])
    file.flush()
    return Examples(RowFile(file, (spec.tiles, spec.values), np.uint8), np.concatenate(labels))
