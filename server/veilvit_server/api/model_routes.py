"""The owner's API for models, their jobs, their versions and their invitations."""

import time
from typing import Annotated

from fastapi import APIRouter, Path
from sqlalchemy import func, select

from veilvit_server.api.dependencies import GuardedCatalogue, Name, OwnCatalogue, TheEngine
from veilvit_server.store.catalogue import describe
from veilvit_server.store.files import delete_with_files
from veilvit_server.store.jobs import queue_job
from veilvit_server.store.owners import issue_token
from veilvit_server.store.tables import Token
from veilvit_server.store.versions import find_version, serve
from veilvit_shared.errors import NotFoundError, QuotaError
from veilvit_shared.protocol import messages

router = APIRouter(prefix="/v1/models")
MAX_INVITATIONS = 10_000


@router.get("")
def list_models(catalogue: OwnCatalogue) -> messages.ModelList:
    return messages.ModelList(models=catalogue.describe_all())


@router.put("/{name}")
def create_model(
    name: Name, request: messages.ModelRequest, catalogue: OwnCatalogue
) -> messages.ModelInfo:
    return catalogue.create(name, request)


@router.get("/{name}")
def describe_model(name: Name, catalogue: OwnCatalogue) -> messages.ModelInfo:
    with catalogue.reading(name) as (session, model):
        return describe(session, model)


@router.delete("/{name}", status_code=204)
def delete_model(name: Name, catalogue: OwnCatalogue, engine: TheEngine) -> None:
    with catalogue.writing(name) as (session, model):
        delete_with_files(session, model)
    catalogue.files.clear_leftovers()
    engine.models.drop_removed(catalogue.files.database)


@router.post("/{name}/jobs", status_code=202)
def start_job(
    name: Name, request: messages.JobRequest, catalogue: GuardedCatalogue
) -> messages.ModelInfo:
    with catalogue.writing(name) as (session, model):
        queue_job(session, model, request.recipe)
        return describe(session, model)


@router.post("/{name}/cancel")
def cancel_job(name: Name, catalogue: OwnCatalogue) -> messages.ModelInfo:
    return catalogue.cancel_job(name)


@router.put("/{name}/served")
def serve_version(
    name: Name, request: messages.ServeRequest, catalogue: OwnCatalogue
) -> messages.ModelInfo:
    with catalogue.writing(name) as (session, model):
        serve(session, model, find_version(session, model, request.version))
        return describe(session, model)


@router.post("/{name}/invitations", status_code=201)
def invite(
    name: Name, request: messages.InvitationRequest, catalogue: OwnCatalogue
) -> messages.IssuedToken:
    with catalogue.writing(name) as (session, model):
        count = session.scalar(select(func.count()).where(Token.model_id == model.id)) or 0
        if count >= MAX_INVITATIONS:
            raise QuotaError(f"A model can have {MAX_INVITATIONS:,} invitations.", "Revoke some.")
        token = Token(
            kind="query",
            owner_id=model.owner_id,
            model_id=model.id,
            model_name=name,
            classes=model.network["classes"],
            expires=request.seconds and time.time() + request.seconds,
        )
        secret = issue_token(session, token)
        return messages.IssuedToken(
            id=token.id, created=token.created, expires=token.expires, token=secret
        )


@router.get("/{name}/invitations")
def list_invitations(name: Name, catalogue: OwnCatalogue) -> messages.InvitationList:
    with catalogue.reading(name) as (session, model):
        rows = session.scalars(select(Token).filter_by(model_id=model.id).order_by(Token.created))
        listed = [messages.InvitationInfo.model_validate(row, from_attributes=True) for row in rows]
        return messages.InvitationList(invitations=listed)


@router.delete("/{name}/invitations/{invitation}", status_code=204)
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
