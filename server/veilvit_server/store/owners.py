"""Owners and bearer tokens. Tokens are random and long, so a plain SHA-256 is safe to store."""

import hashlib
import secrets
import time
from contextlib import suppress
from typing import NamedTuple

from sqlalchemy import Integer, bindparam, delete, func, select, update
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from veilvit_server.settings import Settings
from veilvit_server.store.database import Database
from veilvit_server.store.files import open_storage
from veilvit_server.store.tables import File, Model, Owner, Token, Version
from veilvit_shared.errors import InputError, TokenError
from veilvit_shared.files import replace_private
from veilvit_shared.protocol.messages import checked_name

FIRST_OWNER = "owner"
_BY_DIGEST = (
    select(Token, Model, Version)
    .outerjoin(Model, (Model.owner_id == Token.owner_id) & (Model.name == bindparam("name")))
    .outerjoin(
        Version,
        (Version.model_id == Model.id)
        & (
            Version.number
            == func.coalesce(bindparam("number", type_=Integer), Model.served_version)
        ),
    )
    .where(Token.sha256 == bindparam("digest"))
)


class Access(NamedTuple):
    """A token, with the model and the version that it asks for, if its owner has them."""

    token: Token
    model: Model | None
    version: Version | None


def set_up(database: Database, settings: Settings) -> None:
    """At the very first start, add the first owner and write their token to a file."""
    with database.writing() as session:
        if session.scalar(select(Owner).limit(1)) is None:
            if open_storage(settings).names():  # the janitor would take them for leftovers
                raise InputError(
                    "The database is new, but the storage already holds a server's files.",
                    "Point the server at their database, or at an empty folder or bucket.",
                )
            write_first_token(_add(session, FIRST_OWNER), settings)


def write_first_token(token: str, settings: Settings) -> None:
    replace_private(settings.owner_token_file, f"{token}\n".encode())


def drop_dead_token_file(database: Database, settings: Settings) -> None:
    try:
        authenticate(database, f"Bearer {settings.owner_token_file.read_text()}")
    except (TokenError, FileNotFoundError):
        settings.owner_token_file.unlink(missing_ok=True)


def add(database: Database, name: str) -> str:
    with database.writing() as session:
        if session.scalar(select(Owner).filter_by(name=checked_name(name, "an owner"))):
            raise InputError(f"There is already an owner {name!r}.", "Choose another name.")
        return _add(session, name)


def replace_token(database: Database, name: str, kind: str) -> str:
    with database.writing() as session:
        owner = _find(session, name)
        session.execute(delete(Token).filter_by(owner_id=owner.id, kind=kind))
        return issue_token(session, Token(kind=kind, owner_id=owner.id))


def remove(database: Database, name: str) -> None:
    if name == FIRST_OWNER:
        raise InputError("The first owner can't be removed.", "`reset-token` locks them out.")
    with database.writing() as session:
        session.delete(_find(session, name))


def names(database: Database) -> list[str]:
    with database.reading() as session:
        return list(session.scalars(select(Owner.name).order_by(Owner.name)))


def usage(database: Database) -> list[tuple[str, int, int]]:
    """Each owner's name, number of models and stored bytes."""
    totals = (
        select(Owner.name, func.count(Model.id.distinct()), func.sum(File.size))
        .outerjoin(Model, Model.owner_id == Owner.id)
        .outerjoin(File, File.model_id == Model.id)
        .group_by(Owner.name)
        .order_by(Owner.name)
    )
    with database.reading() as session:
        return [(name, models, int(size or 0)) for name, models, size in session.execute(totals)]


def _add(session: Session, name: str) -> str:
    session.add(owner := Owner(name=name))
    session.flush()
    return issue_token(session, Token(kind="owner", owner_id=owner.id))


def _find(session: Session, name: str) -> Owner:
    owner = session.scalar(select(Owner).filter_by(name=name))
    if owner is None:
        raise InputError(f"There is no owner {name!r}.", "`veilvit-server owners` lists them.")
    return owner


def issue_token(session: Session, token: Token) -> str:
    """Store a token, and return its secret."""
    secret = f"vv{token.kind[0]}_{secrets.token_urlsafe(32)}"
    token.sha256 = _digest(secret)
    session.add(token)
    session.flush()
    return secret


def authenticate(
    database: Database, authorization: str, name: str = "", number: int | None = None
) -> Access:
    """One read, which is all that a query needs. Nothing is cached, so a revocation is prompt."""
    scheme, _, secret = authorization.partition(" ")
    asked = {"digest": _digest(secret.strip()), "name": name, "number": number}
    with database.reading() as session:
        token, model, version = session.execute(_BY_DIGEST, asked).first() or (None, None, None)
    if token is None or scheme.lower() != "bearer":
        raise TokenError(
            "The server does not accept this token: it is wrong, or was revoked.",
            "An owner gets one from the operator, or from the file owner-token in the server's "
            "data folder; a client needs a new invitation.",
        )
    if token.expires is not None and token.expires < time.time():
        raise TokenError("This invitation has expired.", "Ask the owner for a new one.")
    return Access(token, model, version)


def use_is_noted(token: Token) -> bool:
    """To the minute, so that few queries wait for a write."""
    return (token.last_used or 0) > time.time() - 60


def note_use(database: Database, token: Token) -> None:
    """A full disk or a read-only database must not stop queries."""
    with suppress(OperationalError), database.writing() as session:
        session.execute(update(Token).filter_by(id=token.id).values(last_used=time.time()))


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
