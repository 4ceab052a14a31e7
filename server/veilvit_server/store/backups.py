"""Backing a running server up, and restoring it. A backup is a data folder of its own."""

import hashlib
import sqlite3
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import delete, insert, select
from sqlalchemy.orm import Session

from veilvit_server.settings import Settings
from veilvit_server.store.database import Database
from veilvit_server.store.files import FROM_A_BACKUP, Files, missing_files, open_storage
from veilvit_server.store.storage import Folder, Storage
from veilvit_server.store.tables import Base, File
from veilvit_shared.errors import InputError
from veilvit_shared.files import refuse_existing

Rows = dict[str, list[dict[str, Any]]]  # by table
_RESERVED_SECONDS = 24 * 3600


def back_up(files: Files, folder: Path) -> Rows:
    """Files never change, so it copies until it has all those that one moment's rows name."""
    refuse_existing(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".veilvit-") as scratch:
        copy = Database(settings := _folder_settings(draft := Path(scratch, "backup")))
        storage, copied, lost = open_storage(settings), dict[str, str](), set[str]()
        while True:
            rows = _snapshot(files.database)
            needed = {row["id"] for row in rows["files"]}
            if lost & needed:
                raise missing_files(len(lost & needed))
            for file in needed - copied.keys():
                with suppress(FileNotFoundError):
                    copied[file] = _copy(file, files.storage, storage)
            if not (lost := needed - copied.keys()):
                break
        storage.remove(*copied.keys() - needed)
        for row in rows["files"]:  # a trainer's files come without one
            row["sha256"] = row["sha256"] or copied[row["id"]]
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
    for row in rows["files"]:
        with source.local(row["id"]) as path, path.open("rb") as file:
            size, checksum = path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest()
        if row["size"] != size or row["sha256"] not in (None, checksum):
            raise InputError(f"{path} is damaged.", "Restore a whole backup. Nothing was changed.")
    reserved = {"source": FROM_A_BACKUP, "remove_after": time.time() + _RESERVED_SECONDS}
    with files.database.writing() as session:  # or a running server would clear them as unknown
        known = set(session.scalars(select(File.id)))
        new = (row for row in rows["files"] if row["id"] not in known)
        session.add_all(File(id=row["id"], size=row["size"], **reserved) for row in new)
    try:
        for row in rows["files"]:
            _copy(row["id"], source, files.storage)
        with files.database.writing() as session:
            _replace_rows(session, rows)
    finally:
        with files.database.writing() as session:
            session.execute(delete(File).filter_by(source=FROM_A_BACKUP))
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


def _copy(file: str, source: Storage, target: Storage) -> str:
    """Returns its checksum."""
    digest = hashlib.sha256()
    with target.scratch_file() as path:
        with path.open("wb") as copy:
            for chunk in source.read(file):
                digest.update(chunk)
                copy.write(chunk)
        target.put(file, path)
    return digest.hexdigest()


def _folder_settings(folder: Path) -> Settings:
    return Settings(data=folder, database_url=None, files_url=None)
