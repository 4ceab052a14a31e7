"""The Open Inference Protocol, under /v2."""

import asyncio
from concurrent.futures import Future
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from numpy.typing import NDArray
from sqlalchemy import text
from starlette.requests import ClientDisconnect

from veilvit_server.api.dependencies import Name
from veilvit_server.api.monitoring import IMAGES
from veilvit_server.serving.loaded_models import Servable
from veilvit_server.store.files import Files
from veilvit_server.store.owners import note_use, use_is_noted
from veilvit_server.store.tables import Model, Version
from veilvit_server.store.versions import network_of, no_model, no_version, not_trained, versions_of
from veilvit_shared.errors import (
    ForbiddenError,
    KeyMismatchError,
    RefusedError,
    TooLargeError,
)
from veilvit_shared.protocol import inference
from veilvit_shared.protocol.messages import NetworkSpec, Serving

router = APIRouter(prefix="/v2")
_NEW_INVITATION = "Ask the owner for a new invitation."
_QUERY_BODY = {
    "description": "An inference request of the Open Inference Protocol v2",
    "content": {"application/json": {"schema": {"type": "object"}}, "application/octet-stream": {}},
}
_QUERY: dict[str, Any] = {"requestBody": _QUERY_BODY}
_NUMBER = {
    "parameters": [
        {"name": "number", "in": "path", "required": True, "schema": {"type": "integer"}}
    ]
}


class Asked(NamedTuple):
    """A model, and the version that the path names or else the served one."""

    model: Model
    version: Version | None


def _permitted(name: str, request: Request) -> Asked:
    """The gate has looked them up."""
    token, model, found = request.state.access
    if token.model_name not in (None, name):
        raise ForbiddenError(
            f"This invitation is for model {token.model_name!r}, not {name!r}.", _NEW_INVITATION
        )
    if token.model_name and token.model_id is None:
        raise KeyMismatchError(
            f"This invitation's key is stale: model {name!r} was deleted or given new keys.",
            _NEW_INVITATION,
        )
    if model is None or model.name != name:
        raise no_model(name)
    number = request.path_params.get("number")
    if number is not None and (found is None or number != str(found.number)):
        raise no_version(model, number)
    return Asked(model, found)


def _usable(asked: Asked, request: Request) -> Version:
    model, found = asked
    if found is None:
        raise not_trained(model)
    if found.classes > (request.state.access.token.classes or found.classes):
        raise KeyMismatchError(
            f"Model {model.name!r} has new classes, which this invitation has no names for.",
            _NEW_INVITATION,
        )
    return found


@router.get("")
async def server_metadata() -> dict[str, Any]:
    return {"name": "veilvit", "version": version("veilvit"), "extensions": ["binary_tensor_data"]}


@router.get("/health/live")
async def live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready")
def ready(request: Request) -> dict[str, bool]:
    files: Files = request.app.state.files
    with files.database.reading() as session:
        session.execute(text("SELECT 1"))
    files.check()
    return {"ready": True}


@router.get("/models/{name}")
@router.get("/models/{name}/versions/{number}", openapi_extra=_NUMBER)
def model_metadata(name: Name, request: Request) -> dict[str, Any]:
    model, found = _permitted(name, request)
    spec = network_of(model, found) if found else NetworkSpec(**model.network)
    with request.app.state.files.database.reading() as session:
        numbers = [str(each.number) for each in versions_of(session, model)]
    outputs = [{"name": "logits", "datatype": "FP32", "shape": [-1, spec.classes]}]
    if found and found.familiarity_file:
        outputs.append({"name": "unfamiliarity", "datatype": "FP32", "shape": [-1]})
    return {
        "name": model.name,
        "versions": numbers,
        "platform": "veilvit",
        "inputs": [{"name": "tiles", "datatype": "UINT8", "shape": [-1, spec.tiles, spec.values]}],
        "outputs": outputs,
    }


@router.get("/models/{name}/ready")
@router.get("/models/{name}/versions/{number}/ready", openapi_extra=_NUMBER)
def model_ready(name: Name, request: Request) -> dict[str, Any]:
    file, files = _usable(_permitted(name, request), request).file, request.app.state.files
    with files.opening(file):
        next(files.storage.read(file), b"")
    return {"name": name, "ready": True}


@router.post("/models/{name}/infer", openapi_extra=_QUERY)
@router.post("/models/{name}/versions/{number}/infer", openapi_extra=_QUERY | _NUMBER)
async def infer(name: Name, request: Request) -> Response:
    asked, token = _permitted(name, request), request.state.access.token
    engine, files = request.app.state.engine, request.app.state.files
    if token.model_name and not use_is_noted(token):
        await run_in_threadpool(note_use, files.database, token)
    model, served = asked.model, _usable(asked, request)
    spec, body = network_of(model, served), await request.body()
    json_length = request.headers.get(inference.JSON_LENGTH_HEADER)
    if json_length is not None and len(json_length) <= 4:  # too little JSON to be worth a thread
        query, tiles = _read(model, spec, body, json_length)
    else:
        query, tiles = await run_in_threadpool(_read, model, spec, body, json_length)
    stored = (served.file, served.int8_file, served.familiarity_file)
    servable = Servable(*stored, spec, Serving(**served.serving))
    with files.opening(*stored):
        if isinstance(runner := engine.models.get(servable), Future):
            runner = await asyncio.shield(asyncio.wrap_future(runner))  # others may wait for it too
    outputs = await _unless_gone(request, engine.submit(model.owner_id, runner, tiles))
    IMAGES.inc(len(tiles))
    body, headers = inference.encode_answer(model.name, served.number, query, outputs)
    return Response(body, headers=headers)


async def _unless_gone(request: Request, answer: Future[inference.Outputs]) -> inference.Outputs:
    """Once the body is read, the only message that can come is that the caller has gone."""
    gone = asyncio.ensure_future(request.receive())
    answered = asyncio.wrap_future(answer)
    try:
        await asyncio.wait((gone, answered), return_when=asyncio.FIRST_COMPLETED)
        if not answered.done():
            raise ClientDisconnect
        return answered.result()
    finally:
        gone.cancel()
        answered.cancel()


def _read(
    model: Model, spec: NetworkSpec, body: bytes, json_length: str | None
) -> tuple[inference.Query, NDArray[np.uint8]]:
    """Check a query whole before it is queued, so that a bad one can't fail its batch."""
    wanted = f"Send 'tiles' as UINT8 of shape [images, {spec.tiles}, {spec.values}]."
    try:
        query, values = inference.split_body(body, json_length, inference.Query)
        if query.parameters.key_id != model.key_id:
            raise KeyMismatchError(
                f"Key mismatch: the query's key_id ({query.parameters.key_id or 'missing'}) "
                f"is not that of model {model.name!r}.",
                _NEW_INVITATION,
            )
        shape = query.inputs[0].shape
        if shape[1:] != [spec.tiles, spec.values] or shape[0] == 0:
            raise ValueError(f"model {model.name!r} takes no tensor of shape {shape}")
        if shape[0] > inference.MAX_QUERY_IMAGES:
            raise TooLargeError(
                f"The query holds {shape[0]} images.",
                f"Send at most {inference.MAX_QUERY_IMAGES} at a time.",
            )
        return query, inference.read_tensor(query.inputs[0], values, "tiles", "UINT8")
    except ValueError as error:
        raise RefusedError(f"Bad query: {error}.", wanted) from None
