"""The photos that a model is to hold, and where the server has them. It never leaves the owner."""

import os
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self
from urllib.parse import quote, unquote_to_bytes

from pydantic import Field

from veilvit_shared.protocol.messages import Message, Split

RecipeName = Literal["default", "paper"]


class PlannedPhoto(Message):
    id: str
    paths: list[str]  # every place where it has been seen, the latest first
    sha256: str
    label: str
    split: Split
    group: str = ""  # such as its patient, all of whose photos are in one split
    removed: bool = False  # its record stays, since a near-duplicate could still give it away
    forgotten: bool = False  # its record goes too, once the server has erased it

    @property
    def path(self) -> Path:
        return parse_path(self.paths[0])

    def seen_at(self, path: Path) -> Self:
        paths = dict.fromkeys([spell_path(path), *self.paths])
        return self.model_copy(update={"paths": list(paths)})


class Row(NamedTuple):
    """An image of a shard."""

    photo: str  # its id
    label: int


class Plan(Message):
    """upload.json. It is saved before the server is asked, so any command can finish the work."""

    format: Literal["veilvit-upload"] = "veilvit-upload"
    version: Literal[2] = 2
    server: str
    source: str  # the folder, zip or CSV that last stated all the photos
    layout: dict[str, Any] = Field(default={})  # the flags that it was read with
    contents: list[str]  # a digest of that, and of each one added, to recognise them again
    keep_near_duplicates: bool
    keep_shared_layout: bool = False
    epochs: int | None
    recipe: RecipeName = "default"
    photos: list[PlannedPhoto]
    # By checksum. Those that were replaced stay, since a restored server may hold them again.
    shards: dict[str, list[Row]] = Field(default={})
    revision: int = 0  # the server's, when it was last seen to hold `held`
    held: list[str] = Field(default=[])
    proposed: list[str] | None = None  # to take their place, by a request that had no reply yet
    erased: int = 0  # the revision that last erased photos
    erased_ids: list[str] = Field(default=[])  # so that no import brings their records back
    invitations: dict[str, str] = Field(default={})  # each one's label, by its id

    @property
    def stated(self) -> list[PlannedPhoto]:
        return [photo for photo in self.photos if not photo.removed]

    def changed(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)

    def merged(self, other: "Plan") -> Self:
        """With what another home knows of the shards that this one has seen at the server."""
        own, held = {photo.id for photo in self.photos}, set(self.held)
        shards = {
            checksum: rows
            for checksum, rows in other.shards.items()
            if checksum not in self.shards and (checksum in held or own >= {r.photo for r in rows})
        }
        new = {row.photo for rows in shards.values() for row in rows} - own
        photos = self.photos + [photo for photo in other.photos if photo.id in new]
        erased = {*self.erased_ids, *other.erased_ids}
        return self.changed(
            photos=[photo for photo in photos if photo.id not in erased],
            erased=max(self.erased, other.erased),
            erased_ids=sorted(erased),
            shards=self.shards | shards,
            invitations=other.invitations | self.invitations,
        )


def spell_path(path: Path) -> str:
    """Whole, and percent-encoded, because a file's name need not be valid Unicode."""
    return quote(os.fsencode(path.absolute().as_posix()))


def parse_path(spelled: str) -> Path:
    return Path(os.fsdecode(unquote_to_bytes(spelled)))
