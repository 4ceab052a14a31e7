"""The two files that the owner keeps for each model."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal
from urllib.parse import quote, unquote_to_bytes

from pydantic import Field

from veilvit_owner.method.keys import ModelKey
from veilvit_shared.cipher import AnyCipher
from veilvit_shared.protocol.messages import Identifier, Message, NetworkSpec, Split

RecipeName = Literal["default", "paper"]


class Normalisation(Message):
    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]


class Keys(Message):
    """keys.json: all that is needed to query or decrypt a model."""

    format: Literal["veilvit-keys"] = "veilvit-keys"
    version: Literal[1, 2] = 1
    key_id: Identifier
    backbone: str
    normalisation: Normalisation
    network: NetworkSpec
    fixed_blocks: int
    fixed_pixels: int
    model_key: ModelKey
    cipher: AnyCipher
    classes: list[str] = Field(repr=False)  # in the server's order

    def labels(self, names: Iterable[str]) -> list[int]:
        """The numbers by which the server knows these classes."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        return [numbers[name] for name in names]

    @property
    def rotation_name(self) -> str:
        """What the server calls a model's copy under these keys, until it is swapped in."""
        return f"rotating-{self.key_id}"


class PlannedPhoto(Message):
    path: str  # from the root of the plan's source, or whole
    sha256: str
    label: int


class Plan(Message):
    """upload.json: which photo goes into which shard, so that an upload can resume."""

    format: Literal["veilvit-upload"] = "veilvit-upload"
    version: Literal[1] = 1
    server: str
    source: str  # the folder, zip or CSV that the model began with
    contents: list[str]  # a digest of that, and of each one added, to recognise them again
    keep_near_duplicates: bool
    keep_shared_layout: bool = False
    epochs: int | None
    recipe: RecipeName = "default"
    shards: dict[Split, list[list[PlannedPhoto]]]

    @property
    def photos(self) -> list[PlannedPhoto]:
        return [photo for shards in self.shards.values() for shard in shards for photo in shard]


def spell_path(path: Path) -> str:
    """Percent-encoded, because a file's name need not be valid Unicode."""
    return quote(os.fsencode(path.as_posix()))


def parse_path(spelled: str) -> Path:
    return Path(os.fsdecode(unquote_to_bytes(spelled)))
