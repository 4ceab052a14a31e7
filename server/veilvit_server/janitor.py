"""Clearing what was abandoned, or left behind by a process that was killed."""

import asyncio
import logging
import time

from sqlalchemy import delete, exists, select

from veilvit_server.files import Files
from veilvit_server.loaded_models import LoadedModels
from veilvit_server.settings import Settings
from veilvit_server.tables import Job, Model, Token, Version

_ROUND_SECONDS = 30
_DEAD_TOKEN_SECONDS = 30 * 24 * 3600  # until then, its holder is told that it has expired
_log = logging.getLogger("veilvit.server")


async def keep_tidy(files: Files, models: LoadedModels, settings: Settings) -> None:
    while True:
        try:
            await asyncio.to_thread(tidy, files, settings)
            await asyncio.to_thread(unload_unserved, files, models)
        except Exception:
            _log.exception("Can't tidy up")
        await asyncio.sleep(min(_ROUND_SECONDS, 3600 * settings.abandon_hours))


def unload_unserved(files: Files, models: LoadedModels) -> None:
    served = select(Version.file).join(Model).where(Version.number == Model.served_version)
    with files.database.reading() as session:
        models.keep_only(set(session.scalars(served)))


def tidy(files: Files, settings: Settings) -> None:
    files.storage.sweep()
    untouched = Model.touched < time.time() - 3600 * settings.abandon_hours
    never_trained = ~exists().where(Job.model_id == Model.id) & Model.served_version.is_(None)
    with files.database.writing() as session:
        session.execute(delete(Model).where(untouched, never_trained))
        session.execute(delete(Token).where(Token.expires < time.time() - _DEAD_TOKEN_SECONDS))
    files.purge()
