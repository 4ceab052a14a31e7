"""Bearer tokens. They are random and long, so a plain SHA-256 is safe to store."""

import hashlib
import secrets
import time

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from veilvit_server.store.database import Database
from veilvit_server.store.tables import Token
from veilvit_shared.errors import TokenError

_BY_DIGEST = select(Token).where(Token.sha256 == bindparam("digest"))


def issue(session: Session, token: Token) -> str:
    """Store a token, and return its secret."""
    secret = f"vv{token.kind[0]}_{secrets.token_urlsafe(32)}"
    token.sha256 = _digest(secret)
    session.add(token)
    session.flush()
    return secret


def authenticate(database: Database, authorization: str) -> Token:
    scheme, _, secret = authorization.partition(" ")
    with database.reading() as session:
        token = session.scalar(_BY_DIGEST, {"digest": _digest(secret.strip())})
    if token is None or scheme.lower() != "bearer":
        raise TokenError(
            "The server does not accept this token: it is wrong, or was revoked.",
            "An owner gets one from the operator, or from the file owner-token in the server's "
            "data folder; a client needs a new invitation.",
        )
    if token.expires is not None and token.expires < time.time():
        raise TokenError("This invitation has expired.", "Ask the owner for a new one.")
    return token


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
