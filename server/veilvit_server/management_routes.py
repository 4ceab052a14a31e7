"""The owner's API, under /v1."""

import hashlib
import pathlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import APIRouter, Header, Path, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from veilvit_server.catalogue import served_file
from veilvit_server.dependencies import Name, OwnCatalogue, TheEngine
from veilvit_server.storage import Storage
from veilvit_shared.errors import RefusedError
from veilvit_shared.messages import (
    CHECKSUM_HEADER,
    MAX_SHARDS,
    IssuedToken,
    JobRequest,
    ModelInfo,
    ModelList,
    ModelRequest,
    ShardList,
    Split,
)

router = APIRouter(prefix="/v1/models")
Checksum = Annotated[str, Header(alias=CHECKSUM_HEADER, pattern="^[0-9a-f]{64}$")]


@router.get("")
def list_models(catalogue: OwnCatalogue) -> ModelList:
    return ModelList(models=catalogue.describe_all())


@router.put("/{name}")
def create_model(name: Name, request: ModelRequest, catalogue: OwnCatalogue) -> ModelInfo:
    return catalogue.create(name, request)


@router.get("/{name}")
def describe_model(name: Name, catalogue: OwnCatalogue) -> ModelInfo:
    return catalogue.describe(name)


@router.delete("/{name}", status_code=204)
def delete_model(name: Name, catalogue: OwnCatalogue, engine: TheEngine) -> None:
    if file := catalogue.delete(name).served_file:
        engine.unload(file)


@router.put("/{name}/weights", status_code=204)
async def upload_weights(
    name: Name, request: Request, checksum: Checksum, catalogue: OwnCatalogue
) -> None:
    model = await run_in_threadpool(catalogue.find, name)
    async with _received(request, checksum, catalogue.storage) as upload:
        await run_in_threadpool(catalogue.add_weights, model, upload)


@router.get("/{name}/weights")
def download_weights(name: Name, catalogue: OwnCatalogue) -> StreamingResponse:
    file = served_file(catalogue.find(name))
    return StreamingResponse(
        catalogue.storage.read(file),
        media_type="application/octet-stream",
        headers={"Content-Length": str(catalogue.storage.size(file))},
    )


@router.get("/{name}/shards")
def list_shards(name: Name, catalogue: OwnCatalogue) -> ShardList:
    return ShardList(shards=catalogue.shard_numbers(name))


@router.put("/{name}/shards/{split}/{number}", status_code=204)
async def upload_shard(
    name: Name,
    split: Split,
    number: Annotated[int, Path(ge=0, lt=MAX_SHARDS)],
    request: Request,
    checksum: Checksum,
    catalogue: OwnCatalogue,
) -> None:
    model = await run_in_threadpool(catalogue.find, name)
    async with _received(request, checksum, catalogue.storage) as upload:
        await run_in_threadpool(catalogue.add_shard, model, split, number, upload)


@router.post("/{name}/jobs", status_code=202)
def start_job(name: Name, request: JobRequest, catalogue: OwnCatalogue) -> ModelInfo:
    return catalogue.start_job(name, request)


@router.post("/{name}/cancel")
def cancel_job(name: Name, catalogue: OwnCatalogue) -> ModelInfo:
    return catalogue.cancel_job(name)


@router.post("/{name}/tokens", status_code=201)
def issue_query_token(name: Name, catalogue: OwnCatalogue) -> IssuedToken:
    return IssuedToken(token=catalogue.invite(name))


@asynccontextmanager
async def _received(
    request: Request, checksum: str, storage: Storage
) -> AsyncIterator[pathlib.Path]:
    digest = hashlib.sha256()
    with storage.scratch_file() as path:
        with path.open("wb") as file:
            async for chunk in request.stream():
                digest.update(chunk)
                await run_in_threadpool(file.write, chunk)
        if digest.hexdigest() != checksum:
            raise RefusedError("The upload does not match its checksum.", "Send it again.")
        yield path
