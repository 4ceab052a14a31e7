"""The Open Inference Protocol, under /v2."""

import asyncio
from importlib.metadata import version
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from numpy.typing import NDArray
from sqlalchemy import text

from veilvit_server.api.dependencies import Name, OwnCatalogue, TheEngine
from veilvit_server.api.monitoring import IMAGES
from veilvit_server.serving.loaded_models import Servable
from veilvit_server.store.tables import Model, Token, Version
from veilvit_server.store.versions import not_trained
from veilvit_shared.errors import ForbiddenError, KeyMismatchError, RefusedError, TooLargeError
from veilvit_shared.protocol import inference
from veilvit_shared.protocol.messages import NetworkSpec, Serving

router = APIRouter(prefix="/v2")
_NEW_INVITATION = "Ask the owner for a new invitation."
_QUERY_BODY = {
    "description": "An inference request of the Open Inference Protocol v2",
    "content": {"application/json": {"schema": {"type": "object"}}, "application/octet-stream": {}},
}


def _permitted_model(
    name: Name, request: Request, catalogue: OwnCatalogue
) -> tuple[Model, Version | None]:
    token: Token = request.state.token
    if token.model_name not in (None, name):
        raise ForbiddenError(
            f"This invitation is for model {token.model_name!r}, not {name!r}.", _NEW_INVITATION
        )
    if token.model_name and token.model_id is None:
        raise KeyMismatchError(
            f"This invitation's key is stale: model {name!r} was deleted or given new keys.",
            _NEW_INVITATION,
        )
    return catalogue.served(name)


PermittedModel = Annotated[tuple[Model, Version | None], Depends(_permitted_model)]


@router.get("")
async def server_metadata() -> dict[str, Any]:
    return {"name": "veilvit", "version": version("veilvit"), "extensions": ["binary_tensor_data"]}


@router.get("/health/live")
async def live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready")
def ready(request: Request) -> dict[str, bool]:
    with request.app.state.files.database.reading() as session:
        session.execute(text("SELECT 1"))
    return {"ready": True}


@router.get("/models/{name}")
async def model_metadata(permitted: PermittedModel) -> dict[str, Any]:
    model, served = permitted
    spec = NetworkSpec(**model.network)
    return {
        "name": model.name,
        "versions": [str(served.number)] if served else [],
        "platform": "veilvit",
        "inputs": [{"name": "tiles", "datatype": "UINT8", "shape": [-1, spec.tiles, spec.values]}],
        "outputs": [{"name": "logits", "datatype": "FP32", "shape": [-1, spec.classes]}],
    }


@router.get("/models/{name}/ready")
async def model_ready(permitted: PermittedModel) -> dict[str, Any]:
    model, served = permitted
    if served is None:
        raise not_trained(model)
    return {"name": model.name, "ready": True}


@router.post("/models/{name}/infer", openapi_extra={"requestBody": _QUERY_BODY})
async def infer(permitted: PermittedModel, request: Request, engine: TheEngine) -> Response:
    model, served = permitted
    if served is None:
        raise not_trained(model)
    spec, body = NetworkSpec(**model.network), await request.body()
    json_length = request.headers.get(inference.JSON_LENGTH_HEADER)
    if json_length is not None and len(json_length) <= 4:  # too little JSON to be worth a thread
        query, tiles = _read(model, spec, body, json_length)
    else:
        query, tiles = await run_in_threadpool(_read, model, spec, body, json_length)
    servable = Servable(served.file, served.int8_file, spec, Serving(**served.serving))
    if not engine.models.peek(servable):  # here, so that it holds up no other model's queries
        await asyncio.to_thread(engine.models.get, servable)
    logits = await asyncio.wrap_future(engine.submit(servable, tiles))
    IMAGES.inc(len(logits))
    body, headers = inference.encode_answer(model.name, served.number, query, logits)
    return Response(body, headers=headers)


def _read(
    model: Model, spec: NetworkSpec, body: bytes, json_length: str | None
) -> tuple[inference.Query, NDArray[np.uint8]]:
    """Check a query whole before it is queued, so that a bad one can't fail its batch."""
    wanted = f"Send 'tiles' as UINT8 of shape [images, {spec.tiles}, {spec.values}]."
    try:
        query, binary = inference.split_body(body, json_length, inference.Query)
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
        tiles = inference.read_tensor(query.inputs[0], binary, "tiles", "UINT8")
        return query.model_copy(update={"inputs": []}), tiles  # JSON's numbers must not queue too
    except ValueError as error:
        raise RefusedError(f"Bad query: {error}.", wanted) from None
