"""Opening the database, SQLite or PostgreSQL, brought up to date."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Engine, create_engine, event, make_url, text
from sqlalchemy.exc import ArgumentError, DatabaseError
from sqlalchemy.orm import Session

from veilvit_server.settings import Settings
from veilvit_shared.errors import InputError

# Writes are few and short, so one lock for them all costs little and rules out every race.
_WRITE_LOCKS = {"sqlite": "BEGIN IMMEDIATE", "postgresql": "SELECT pg_advisory_xact_lock(8420)"}


class Database:
    def __init__(self, settings: Settings) -> None:
        settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.engine = _engine(settings)
        config = Config()
        migrations = str(Path(__file__).parent / "migrations")
        config.set_main_option("script_location", migrations.replace("%", "%%"))
        try:
            with self.writing() as session:
                config.attributes["connection"] = session.connection()
                command.upgrade(config, "head")
        except CommandError as error:
            raise InputError(
                f"The database is from a newer veilvit ({error}).", "Upgrade veilvit."
            ) from None
        except DatabaseError as error:
            cause = str(error.orig).partition("\n")[0]
            raise InputError(
                f"Can't open the database: {cause}.",
                "Check VEILVIT_DATABASE_URL and --data, or move a damaged one away and `restore`.",
            ) from None

    def reading(self) -> Session:
        return Session(self.engine)

    @contextmanager
    def writing(self) -> Iterator[Session]:
        """A transaction that holds the write lock throughout, so what it reads stays true."""
        with Session(self.engine, expire_on_commit=False) as session, session.begin():
            session.execute(text(_WRITE_LOCKS[self.engine.name]))
            yield session


def _engine(settings: Settings) -> Engine:
    if settings.database_url is None:
        url = URL.create("sqlite", database=str(settings.data / "veilvit.db"))
        engine = create_engine(url, connect_args={"timeout": 30}, hide_parameters=True)
        event.listen(engine, "connect", _configure_sqlite)
        return engine
    try:
        url = make_url(settings.database_url.get_secret_value())
    except (ArgumentError, ValueError):
        url = URL.create("unknown")
    if url.get_backend_name() not in ("postgres", "postgresql"):
        raise InputError(
            "VEILVIT_DATABASE_URL is not a PostgreSQL URL.",
            "Write it like postgresql://user@host/veilvit, or leave it out for SQLite.",
        )
    # A process that hangs with the write lock must not stop all the others.
    options = "-c idle_in_transaction_session_timeout=30s"
    return create_engine(
        url.set(drivername="postgresql+psycopg"),
        connect_args={"connect_timeout": 10, "options": options},
        hide_parameters=True,
        pool_pre_ping=True,
    )


def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    for pragma in ("journal_mode=WAL", "foreign_keys=ON", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")
