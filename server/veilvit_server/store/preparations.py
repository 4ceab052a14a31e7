"""The versions that answer in fp32 and wait for a trainer to try a faster precision."""

import time
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import select

from veilvit_server.store.files import Files, discard
from veilvit_server.store.tables import Model, Shard, Version
from veilvit_server.store.versions import network_of
from veilvit_shared.protocol.messages import SPLITS, NetworkSpec, Serving, Split

_SECONDS = 300  # after which another trainer takes it, in case this one has died


class Preparation(NamedTuple):
    version: Version
    network: NetworkSpec
    shard_files: dict[Split, list[str]]


def claim(files: Files) -> Preparation | None:
    due = select(Version).where(Version.prepare_after < time.time()).order_by(Version.created)
    with files.database.reading() as session:  # an idle trainer needs no write lock
        if session.scalar(due) is None:
            return None
    with files.database.writing() as session:
        if (version := session.scalar(due)) is None:
            return None
        version.prepare_after = time.time() + _SECONDS
        # Not later photos, since erasing one of those would leave this version as it is.
        shards = select(Shard.file).filter_by(model_id=version.model_id).order_by(Shard.number)
        shards = shards.where(Shard.since <= version.revision)
        return Preparation(
            version,
            network_of(session.get_one(Model, version.model_id), version),
            {split: list(session.scalars(shards.filter_by(split=split))) for split in SPLITS},
        )


def finish(files: Files, version: Version, serving: Serving, *int8: Path) -> None:
    with files.adding(version.model_id, *int8) as (session, added):
        file = added[0] if added else None
        if (row := session.get(Version, version.id)) and row.preparing:
            row.serving, row.int8_file, row.prepare_after = serving.model_dump(), file, None
        else:
            discard(session, file)
