"""The Open Inference Protocol, under /v2."""

from importlib.metadata import version
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from numpy.typing import NDArray

from veilvit_server.catalogue import served_file
from veilvit_server.dependencies import Name, OwnCatalogue, TheEngine
from veilvit_server.tables import Model, Token
from veilvit_shared import inference
from veilvit_shared.errors import ForbiddenError, KeyMismatchError, RefusedError, TooLargeError
from veilvit_shared.messages import NetworkSpec

router = APIRouter(prefix="/v2")
_NEW_INVITATION = "Ask the owner for a new invitation."


def _permitted_model(name: Name, request: Request, catalogue: OwnCatalogue) -> Model:
    token: Token = request.state.token
    if token.model_name not in (None, name):
        raise ForbiddenError(
            f"This invitation is for model {token.model_name!r}, not {name!r}.", _NEW_INVITATION
        )
    if token.model_name and token.model_id is None:
        raise KeyMismatchError(
            f"This invitation's key is stale: its model {name!r} has been deleted.", _NEW_INVITATION
        )
    return catalogue.find(name)


PermittedModel = Annotated[Model, Depends(_permitted_model)]


@router.get("")
async def server_metadata() -> dict[str, Any]:
    return {"name": "veilvit", "version": version("veilvit"), "extensions": ["binary_tensor_data"]}


@router.get("/health/live")
async def live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready")
async def ready() -> dict[str, bool]:
    return {"ready": True}


@router.get("/models/{name}")
async def model_metadata(model: PermittedModel) -> dict[str, Any]:
    spec = NetworkSpec(**model.network)
    return {
        "name": model.name,
        "platform": "veilvit",
        "inputs": [{"name": "tiles", "datatype": "UINT8", "shape": [-1, spec.tiles, spec.values]}],
        "outputs": [{"name": "logits", "datatype": "FP32", "shape": [-1, spec.classes]}],
    }


@router.get("/models/{name}/ready")
async def model_ready(model: PermittedModel) -> dict[str, Any]:
    served_file(model)
    return {"name": model.name, "ready": True}


@router.post("/models/{name}/infer")
async def infer(model: PermittedModel, request: Request, engine: TheEngine) -> Response:
    spec = NetworkSpec(**model.network)
    json_length = request.headers.get(inference.JSON_LENGTH_HEADER)
    query, tiles = await run_in_threadpool(_read, model, spec, await request.body(), json_length)
    logits = await engine.infer(served_file(model), spec, tiles)
    body, headers = inference.encode_answer(model.name, query, logits)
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
        return query, inference.read_tensor(query.inputs[0], binary, "tiles", "UINT8")
    except ValueError as error:
        raise RefusedError(f"Bad query: {error}.", wanted) from None
