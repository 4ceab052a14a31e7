"""The operator's work: owners, their tokens, and the token that reads metrics."""

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from veilvit_server.settings import Settings
from veilvit_server.store import tokens
from veilvit_server.store.database import Database
from veilvit_server.store.tables import File, Model, Owner, Token
from veilvit_shared.errors import InputError
from veilvit_shared.files import replace_private
from veilvit_shared.protocol.messages import checked_name

FIRST_OWNER = "owner"


def set_up(database: Database, settings: Settings) -> None:
    """At the very first start, add the first owner and write their token to a file."""
    with database.writing() as session:
        if session.scalar(select(Owner).limit(1)) is None:
            replace_private(settings.owner_token_file, f"{_add(session, FIRST_OWNER)}\n".encode())


def add(database: Database, name: str) -> str:
    with database.writing() as session:
        if session.scalar(select(Owner).filter_by(name=checked_name(name, "an owner"))):
            raise InputError(f"There is already an owner {name!r}.", "Choose another name.")
        return _add(session, name)


def replace_token(database: Database, name: str, kind: str) -> str:
    with database.writing() as session:
        owner = _find(session, name)
        session.execute(delete(Token).filter_by(owner_id=owner.id, kind=kind))
        return tokens.issue(session, Token(kind=kind, owner_id=owner.id))


def remove(database: Database, name: str) -> None:
    if name == FIRST_OWNER:
        raise InputError("The first owner can't be removed.", "`reset-token` locks them out.")
    with database.writing() as session:
        session.delete(_find(session, name))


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
    return tokens.issue(session, Token(kind="owner", owner_id=owner.id))


def _find(session: Session, name: str) -> Owner:
    owner = session.scalar(select(Owner).filter_by(name=name))
    if owner is None:
        raise InputError(f"There is no owner {name!r}.", "`veilvit-server owners` lists them.")
    return owner
