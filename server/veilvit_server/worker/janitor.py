"""Clearing what was abandoned, or left behind by a process that was killed."""

import itertools
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import delete, exists

from veilvit_server.serving.loaded_models import LoadedModels
from veilvit_server.settings import Settings
from veilvit_server.store.files import Files
from veilvit_server.store.tables import Job, Model, Token

_ROUND_SECONDS = 30
_ROUNDS_A_LISTING = 10  # since each listing of a bucket is billed
_DEAD_TOKEN_SECONDS = 30 * 24 * 3600  # until then, its holder is told that it has expired
_log = logging.getLogger("veilvit.server")


@contextmanager
def keeping_tidy(files: Files, models: LoadedModels, settings: Settings) -> Iterator[None]:
    stopping, pause = threading.Event(), min(_ROUND_SECONDS, 3600 * settings.abandon_hours)

    def work() -> None:
        for turn in itertools.count(1):
            try:
                if files.missing or turn % _ROUNDS_A_LISTING == 0:
                    files.reconcile()
                tidy(files, settings)
                models.drop_removed(files.database)
            except Exception:
                _log.exception("Can't tidy up")
            if stopping.wait(pause):
                return

    files.reconcile()
    threading.Thread(target=work, daemon=True).start()
    try:
        yield
    finally:
        stopping.set()


def tidy(files: Files, settings: Settings) -> None:
    files.storage.sweep()
    untouched = Model.touched < time.time() - 3600 * settings.abandon_hours
    never_trained = ~exists().where(Job.model_id == Model.id) & Model.served_version.is_(None)
    with files.database.writing() as session:
        session.execute(delete(Model).where(untouched, never_trained))
        session.execute(delete(Token).where(Token.expires < time.time() - _DEAD_TOKEN_SECONDS))
    files.purge()
