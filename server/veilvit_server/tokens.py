"""Bearer tokens. They are random and long, so a plain SHA-256 is safe to store."""

import hashlib
import secrets

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from veilvit_server.database import Database
from veilvit_server.settings import Settings
from veilvit_server.tables import Model, Owner, Token
from veilvit_shared.errors import TokenError
from veilvit_shared.files import write_private

_FIRST_OWNER = "owner"


def issue(session: Session, owner_id: str, model: Model | None = None) -> str:
    """A new token: the owner's own, or one that can only query `model`."""
    secret = f"vv{'q' if model else 'o'}_{secrets.token_urlsafe(32)}"
    token = Token(sha256=_digest(secret), owner_id=owner_id)
    if model:
        token.model_id, token.model_name = model.id, model.name
    session.add(token)
    return secret


def authenticate(database: Database, authorization: str) -> Token:
    scheme, _, secret = authorization.partition(" ")
    with database.reading() as session:
        token = session.scalar(select(Token).where(Token.sha256 == _digest(secret.strip())))
    if token is None or scheme.lower() != "bearer":
        raise TokenError(
            "The server does not accept this token.",
            "An owner's token is in the file owner-token in the server's data folder; "
            "a client needs a new invitation.",
        )
    return token


def set_up_owner(database: Database, settings: Settings, *, replace: bool = False) -> None:
    """Write the owner's token file at the first start, or to `replace` the token."""
    with database.writing() as session:
        owner = session.scalar(select(Owner).where(Owner.name == _FIRST_OWNER))
        if owner and not replace:
            return
        if owner is None:
            owner = Owner(name=_FIRST_OWNER)
            session.add(owner)
            session.flush()
        session.execute(delete(Token).where(Token.owner_id == owner.id, Token.model_name.is_(None)))
        settings.owner_token_file.unlink(missing_ok=True)
        write_private(settings.owner_token_file, f"{issue(session, owner.id)}\n".encode())


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
