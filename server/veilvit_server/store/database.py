"""Opening the database, SQLite or PostgreSQL, brought up to date."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Engine, create_engine, event, make_url, text
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import ArgumentError, DatabaseError, OperationalError
from sqlalchemy.orm import Session

from veilvit_server.settings import Settings
from veilvit_shared.errors import InputError

# Writes are few and short, so one lock for them all costs little and rules out every race.
_WRITE_LOCKS = {
    "sqlite": "BEGIN IMMEDIATE",
    # A process that hangs with the lock must not stop all the others.
    "postgresql": "SELECT set_config('idle_in_transaction_session_timeout', '30s', true), "
    "pg_advisory_xact_lock(8420)",
}
# So that a database that vanishes is missed within a minute. The URL may set others.
_TIMEOUTS = {
    "connect_timeout": "10",
    "keepalives_idle": "20",
    "keepalives_interval": "10",
    "keepalives_count": "3",
    "tcp_user_timeout": "50000",
}
_READ_ONLY = "25006"  # an SQLSTATE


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
    engine = create_engine(
        url.set(drivername="postgresql+psycopg", query=_TIMEOUTS | dict(url.query)),
        connect_args={"prepare_threshold": None},  # a pooler may not keep prepared statements
        hide_parameters=True,
        pool_pre_ping=True,
    )
    event.listen(engine, "handle_error", _read_only_is_an_outage)
    return engine


def _read_only_is_an_outage(context: ExceptionContext) -> None:
    """It is so in a failover. New connections will reach the new primary."""
    if getattr(error := context.original_exception, "sqlstate", None) == _READ_ONLY:
        context.is_disconnect = True
        raise OperationalError(None, None, error)


def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    for pragma in ("journal_mode=WAL", "foreign_keys=ON", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")
