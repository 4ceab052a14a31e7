"""Backing a running server up, and restoring it. A backup is a data folder of its own."""

import hashlib
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from sqlalchemy import delete, insert, select
from sqlalchemy.orm import Session

from veilvit_server.settings import Settings
from veilvit_server.store.database import Database
from veilvit_server.store.files import FROM_A_BACKUP, Files, missing_files
from veilvit_server.store.storage import Folder, Storage, open_storage
from veilvit_server.store.tables import Base, File
from veilvit_shared.errors import InputError
from veilvit_shared.files import refuse_existing

Rows = dict[str, list[dict[str, Any]]]  # by table
_RESERVED_SECONDS = 7 * 24 * 3600


def back_up(files: Files, folder: Path) -> Rows:
    """Files never change, so it copies until it has all those that one moment's rows name."""
    refuse_existing(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".veilvit-") as scratch:
        copy = Database(settings := _folder_settings(draft := Path(scratch, "backup")))
        storage, copied, lost = open_storage(settings), set[str](), set[str]()
        while True:
            rows = _snapshot(files.database)
            needed = {row["id"] for row in rows["files"]}
            if lost & needed:
                raise missing_files(len(lost & needed))
            new = [row for row in rows["files"] if row["id"] not in copied]
            lost = {row["id"] for row in new if not _copy(row, files.storage, storage)}
            copied |= {row["id"] for row in new} - lost
            if not lost:
                break
        storage.remove(*copied - needed)
        with copy.writing() as session:
            _replace_rows(session, rows)
        copy.engine.dispose()
        draft.rename(folder)
    return rows


def restore(folder: Path, files: Files, *, keep_tokens: bool) -> Rows:
    """The server's own rows and files stay until all of the backup has arrived whole."""
    rows = _read(folder)
    if not keep_tokens:
        rows["tokens"] = []
    source = Folder(folder)
    if lacking := {row["id"] for row in rows["files"]} - source.names():
        raise InputError(
            f"The backup in {folder} lacks {len(lacking)} of the files that its database names.",
            "Restore one that is whole. Nothing was changed.",
        )
    due = time.time() + _RESERVED_SECONDS
    with files.database.writing() as session:  # or a running server would clear them as unknown
        known = set(session.scalars(select(File.id)))
        for row in rows["files"]:
            if row["id"] not in known:
                session.add(
                    File(id=row["id"], size=row["size"], source=FROM_A_BACKUP, remove_after=due)
                )
    for row in rows["files"]:
        if not _copy(row, source, files.storage):
            raise InputError(
                f"File {row['id']} of the backup in {folder} is damaged.",
                "Restore one that is whole. Nothing was changed.",
            )
    with files.database.writing() as session:
        _replace_rows(session, rows)
    files.clear_leftovers()
    return rows


def _snapshot(database: Database) -> Rows:
    """Without staged files or checkpoints: owners send the first again, and jobs start anew."""
    with database.writing() as session:
        tables = Base.metadata.sorted_tables
        rows = {
            t.name: [dict(row) for row in session.execute(select(t)).mappings()] for t in tables
        }
    checkpoints = {job["checkpoint_file"] for job in rows["jobs"]}
    rows["files"] = [
        file
        for file in rows["files"]
        if file["model_id"] and file["remove_after"] is None and file["id"] not in checkpoints
    ]
    for job in rows["jobs"]:
        job.update(checkpoint_file=None, lease=None)
        if job["state"] == "running":
            job.update(state="queued", progress={})
    return rows


def _read(folder: Path) -> Rows:
    """From a copy, which is upgraded in the backup's place."""
    if not (path := folder.absolute() / "veilvit.db").is_file():
        raise InputError(f"{folder} is not a backup.", "Give a folder that `backup` made.")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with (
                closing(sqlite3.connect(path)) as original,
                closing(sqlite3.connect(Path(scratch, path.name))) as copy,
            ):
                original.backup(copy)
        except sqlite3.Error as error:
            raise InputError(f"Can't read {path}: {error}.", "Restore another backup.") from None
        rows = _snapshot(database := Database(_folder_settings(Path(scratch))))
        database.engine.dispose()
    if not rows["owners"]:
        raise InputError(f"{path} holds no server's data.", "Restore another backup.")
    return rows


def _replace_rows(session: Session, rows: Rows) -> None:
    for table in reversed(Base.metadata.sorted_tables):
        session.execute(delete(table))
    for table in Base.metadata.sorted_tables:
        if rows[table.name]:
            session.execute(insert(table), rows[table.name])


def _copy(row: dict[str, Any], source: Storage, target: Storage) -> bool:
    """False if the file is gone, or is not as its row describes it."""
    with target.scratch_file() as path:
        digest = hashlib.sha256()
        try:
            with path.open("wb") as copy:
                for chunk in source.read(row["id"]):
                    digest.update(chunk)
                    copy.write(chunk)
        except FileNotFoundError:
            return False
        if row["size"] != path.stat().st_size or row["sha256"] not in (None, digest.hexdigest()):
            return False
        target.put(row["id"], path)
    return True


def _folder_settings(folder: Path) -> Settings:
    return Settings(data=folder, database_url=None, files_url=None)
