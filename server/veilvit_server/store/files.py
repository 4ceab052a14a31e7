"""Keeping the stored files and the database in step, whenever a process may be killed."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from sqlalchemy import delete, func, select, update
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from veilvit_server.settings import MIB, Settings
from veilvit_server.store.bucket import Bucket
from veilvit_server.store.database import Database
from veilvit_server.store.storage import BucketError, Folder, Storage
from veilvit_server.store.tables import File, Model
from veilvit_shared.errors import (
    BusyError,
    MissingFileError,
    NotFoundError,
    QuotaError,
    RevisionError,
)

FROM_A_BACKUP = "backup"  # the source of a file whose model is yet to be restored
_RESERVED_SECONDS = 90
_CHECK_SECONDS = 5
_FILES_AT_A_TIME = 500
_DISCARDED = "discarded"
_log = logging.getLogger("veilvit.server")


class Files:
    def __init__(self, database: Database, settings: Settings) -> None:
        self.database, self.storage = database, open_storage(settings)
        self._quota = settings.owner_storage_mb * MIB
        self.missing: set[str] = set()  # as of the last `reconcile`
        self.all_missing = False
        self._checking, self._checked, self._reachable = threading.Lock(), -math.inf, True

    def check(self) -> None:
        """That the storage is usable. Anyone may ask, so it is tried only now and then."""
        if time.monotonic() > self._checked + _CHECK_SECONDS and self._checking.acquire(False):
            try:
                self.storage.check()
                self._reachable = True
            except (BucketError, OSError) as error:
                _log.error("%s", error)
                self._reachable = False
            finally:
                self._checked = time.monotonic()
                self._checking.release()
        if not self._reachable:
            raise BusyError("The server can't use its storage.", "Try again shortly.")
        if self.all_missing:
            raise missing_files(len(self.missing))

    @contextmanager
    def reserved(
        self, model_id: str, size: int, *, within_quota: bool = False, sha256: str | None = None
    ) -> Iterator[str]:
        """A name for a new file, which is removed unless the block keeps it.

        The reservation is brief and is renewed, so that of a process that is killed soon ends.
        """
        file, ended = self._reserve(model_id, size, within_quota, sha256), threading.Event()
        unkept = (File.id == file, File.remove_after > 0, File.images.is_(None))

        def renew() -> None:
            while not ended.wait(_RESERVED_SECONDS / 5):
                due = time.time() + _RESERVED_SECONDS
                with suppress(SQLAlchemyError), self.database.writing() as session:
                    session.execute(update(File).where(*unkept).values(remove_after=due))

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield file
        except BaseException:
            with self.writing() as session:
                discard(session, session.scalar(select(File.id).where(*unkept)))
            raise
        finally:
            ended.set()

    def _reserve(self, model_id: str, size: int, within_quota: bool, sha256: str | None) -> str:
        with self.database.writing() as session:
            model = session.get(Model, model_id)
            if model is None:
                raise NotFoundError("The model has been deleted.")
            sizes = select(func.sum(File.size)).join(Model).where(Model.owner_id == model.owner_id)
            if within_quota and (used := session.scalar(sizes) or 0) + size > self._quota:
                raise QuotaError(
                    f"You store {used // MIB:,} MiB here, and this upload would pass the limit of "
                    f"{self._quota // MIB:,} MiB.",
                    "Delete a model, or ask the operator to raise VEILVIT_OWNER_STORAGE_MB.",
                )
            model.touched = time.time()
            due = time.time() + _RESERVED_SECONDS
            session.add(file := File(model_id=model_id, size=size, sha256=sha256, remove_after=due))
            session.flush()
            return file.id

    @contextmanager
    def writing(self) -> Iterator[Session]:
        """A transaction. The files that it discards are removed once it is through."""
        with self.database.writing() as session:
            yield session
        try:
            self._remove(session.info.get(_DISCARDED, []))
        except Exception as error:  # the change stands, and `purge` will get to them
            _log.warning("Can't remove files yet: %s", error)

    @contextmanager
    def keeping(self, sources: dict[str, Path]) -> Iterator[Session]:
        """Store reserved files. They are kept only if the block's transaction goes through."""
        for file, source in sources.items():
            self.storage.put(file, source)
        with self.writing() as session:
            for file in sources:
                row = session.get(File, file)
                if row is None or row.model_id is None or row.remove_after == 0:
                    self.storage.remove(*sources)
                    raise RevisionError("The model was changed or deleted meanwhile.")
                row.remove_after = None
            yield session

    @contextmanager
    def adding(self, model_id: str, *sources: Path) -> Iterator[tuple[Session, list[str]]]:
        """Keep a trainer's files, which are never refused for the quota."""
        with ExitStack() as held:
            named = {
                held.enter_context(self.reserved(model_id, s.stat().st_size)): s for s in sources
            }
            yield held.enter_context(self.keeping(named)), list(named)

    def purge(self) -> None:
        """Remove the files that are overdue, or whose model is gone."""
        orphaned = File.model_id.is_(None) & File.source.is_distinct_from(FROM_A_BACKUP)
        due = orphaned | (File.remove_after < time.time())
        with self.database.reading() as session:
            files = list(session.scalars(select(File.id).where(due)))
        self._remove(files)

    def reconcile(self) -> None:
        """Remove the files that the database does not know, and note those that are missing."""
        kept = select(File.id).where(File.remove_after.is_(None), File.model_id.is_not(None))
        with self.database.reading() as session:
            kept_before = set(session.scalars(kept))
        stored = self.storage.names()
        with self.database.reading() as session:
            known = set(session.scalars(select(File.id)))
            needed = kept_before & set(session.scalars(kept))
        self.missing = needed - stored
        self.all_missing = bool(needed) and self.missing == needed
        if self.missing:
            _log.error("%s", missing_files(len(self.missing)))
        # If all are missing, this is likely another server's storage.
        if (unknown := stored - known) and not self.all_missing:
            _log.warning("Removing %d files that the database does not know", len(unknown))
            self.storage.remove(*unknown)

    def clear_leftovers(self) -> None:
        """All that a killed process or a restored database may have left of erased photos."""
        self.storage.sweep()
        self.purge()
        self.reconcile()

    @contextmanager
    def opening(self, *files: str | None) -> Iterator[None]:
        """Explains a FileNotFoundError: one of these files has just been replaced, or is lost."""
        try:
            yield
        except FileNotFoundError:
            with self.database.reading() as session:
                rows = [session.get(File, file) for file in files if file]
            if all(row and row.model_id and row.remove_after != 0 for row in rows):
                raise missing_files() from None
            raise BusyError("The model has just been changed.", "Try again.") from None

    def _remove(self, files: list[str]) -> None:
        for start in range(0, len(files), _FILES_AT_A_TIME):
            some = files[start : start + _FILES_AT_A_TIME]
            self.storage.remove(*some)
            with self.database.writing() as session:
                session.execute(delete(File).where(File.id.in_(some)))


def open_storage(settings: Settings) -> Storage:
    url = settings.files_url
    for folder in ("scratch",) if url else ("scratch", "files"):
        (settings.data / folder).mkdir(exist_ok=True)
    return Bucket(settings.data, url) if url else Folder(settings.data)


def missing_files(count: int | None = None) -> MissingFileError:
    which = f"{count} of the files" if count else "a file of this model"
    return MissingFileError(
        f"The server's storage lacks {which} that its database names.",
        "Its operator must restore the files together with the database, from one backup.",
    )


def discard(session: Session, file: str | None) -> None:
    if file:
        session.execute(update(File).where(File.id == file).values(remove_after=0))
        session.info.setdefault(_DISCARDED, []).append(file)


def delete_with_files(session: Session, model: Model) -> None:
    files = session.scalars(select(File.id).where(File.model_id == model.id))
    session.info.setdefault(_DISCARDED, []).extend(files)
    session.delete(model)
