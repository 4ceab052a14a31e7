"""Dividing photos into shards of a size that is quick to send again."""

from collections.abc import Callable
from pathlib import Path

from veilvit_owner.records import Keys, PlannedPhoto, spell_path
from veilvit_owner.survey import Surveyed

_SHARD_BYTES = 8 * 2**20


def plan_shards(
    photos: list[Surveyed], recorded_path: Callable[[Path], Path], keys: Keys
) -> list[list[PlannedPhoto]]:
    numbers = {label: number for number, label in enumerate(keys.classes)}
    planned = [
        PlannedPhoto(
            path=spell_path(recorded_path(photo.path)),
            sha256=photo.sha256,
            label=numbers[photo.label],
        )
        for photo in photos
    ]
    per_shard = _SHARD_BYTES // (keys.network.tiles * keys.network.values)
    return [planned[start : start + per_shard] for start in range(0, len(planned), per_shard)]
