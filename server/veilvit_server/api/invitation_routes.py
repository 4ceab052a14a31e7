"""The owner's API for the tokens that invitations carry."""

import time
from typing import Annotated

from fastapi import APIRouter, Path
from sqlalchemy import func, select

from veilvit_server.api.dependencies import Name, OwnCatalogue
from veilvit_server.store import tokens
from veilvit_server.store.tables import Token
from veilvit_shared.errors import NotFoundError, QuotaError
from veilvit_shared.protocol.messages import (
    InvitationInfo,
    InvitationList,
    InvitationRequest,
    IssuedToken,
)

MAX_INVITATIONS = 10_000

router = APIRouter(prefix="/v1/models/{name}/invitations")


@router.post("", status_code=201)
def invite(name: Name, request: InvitationRequest, catalogue: OwnCatalogue) -> IssuedToken:
    with catalogue.writing(name) as (session, model):
        count = session.scalar(select(func.count()).where(Token.model_id == model.id)) or 0
        if count >= MAX_INVITATIONS:
            raise QuotaError(f"A model can have {MAX_INVITATIONS:,} invitations.", "Revoke some.")
        token = Token(
            kind="query",
            owner_id=model.owner_id,
            model_id=model.id,
            model_name=name,
            expires=request.seconds and time.time() + request.seconds,
        )
        secret = tokens.issue(session, token)
        return IssuedToken(id=token.id, created=token.created, expires=token.expires, token=secret)


@router.get("")
def list_invitations(name: Name, catalogue: OwnCatalogue) -> InvitationList:
    with catalogue.reading(name) as (session, model):
        rows = session.scalars(select(Token).filter_by(model_id=model.id).order_by(Token.created))
        listed = [InvitationInfo.model_validate(row, from_attributes=True) for row in rows]
        return InvitationList(invitations=listed)


@router.delete("/{invitation}", status_code=204)
def revoke(
    name: Name, invitation: Annotated[str, Path(pattern="^[0-9a-f]{32}$")], catalogue: OwnCatalogue
) -> None:
    with catalogue.writing(name) as (session, model):
        token = session.scalar(select(Token).filter_by(model_id=model.id, id=invitation))
        if token is None:
            raise NotFoundError(
                f"Model {name!r} has no invitation {invitation}.",
                "Check its id against those listed.",
            )
        session.delete(token)
