"""The owner's API for weights and shards, in both directions. Bodies are streamed."""

import itertools
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Path, Query
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from veilvit_server.api.dependencies import GuardedCatalogue, Name, OwnCatalogue, TheEngine
from veilvit_server.api.uploads import Upload
from veilvit_server.store import contents, shards
from veilvit_server.store.catalogue import Catalogue, describe
from veilvit_server.store.tables import File
from veilvit_server.store.versions import find_version
from veilvit_shared.errors import NotFoundError
from veilvit_shared.protocol import messages

router = APIRouter(prefix="/v1/models/{name}")
_SHA256 = "^[0-9a-f]{64}$"
_BINARY: dict[str, Any] = {"requestBody": {"content": {"application/octet-stream": {}}}}
Checksum = Annotated[str, Path(pattern=_SHA256)]
TheUpload = Annotated[Upload, Depends()]


@router.get("/contents")
def list_contents(name: Name, catalogue: OwnCatalogue) -> messages.Contents:
    with catalogue.writing(name) as (session, model):  # so that all its parts are of one moment
        held, uploads = contents.held(session, model), contents.uploads(session, model)
        return messages.Contents(
            model=describe(session, model),
            shards=contents.by_split(held),
            images={file.sha256: shard.images for shard, file in held},
            staged=[checksum for checksum, file in uploads.items() if file.remove_after],
        )


@router.put("/contents")
def change_contents(
    name: Name, request: messages.ContentsRequest, catalogue: GuardedCatalogue, engine: TheEngine
) -> messages.ModelInfo:
    with catalogue.writing(name) as (session, model):
        contents.change(session, model, request)
        catalogue.check_size(messages.NetworkSpec(**model.network))
        changed = describe(session, model)
    if request.erase:
        catalogue.files.clear_leftovers()
        engine.models.drop_removed(catalogue.files.database)
    return changed


@router.post("/rotation")
def rotate_keys(
    name: Name, request: messages.RotationRequest, catalogue: GuardedCatalogue
) -> messages.ModelInfo:
    with catalogue.writing(name) as (session, model):
        contents.rotate(session, model, request)
        return describe(session, model)


@router.put("/weights", status_code=204, openapi_extra=_BINARY)
async def upload_base_weights(
    upload: TheUpload,
    checksum: Annotated[str, Header(alias=messages.CHECKSUM_HEADER, pattern=_SHA256)],
) -> None:
    await upload.weights(checksum, None, as_base=True)


@router.put("/weights/{checksum}", status_code=204, openapi_extra=_BINARY)
async def stage_weights(
    checksum: Checksum,
    classes: Annotated[int, Query(ge=2, le=messages.MAX_CLASSES)],
    upload: TheUpload,
) -> None:
    """Weights under a new key, for a rotation."""
    await upload.weights(checksum, classes)


@router.put("/shards/{checksum}", status_code=204, openapi_extra=_BINARY)
async def stage_shard(checksum: Checksum, upload: TheUpload) -> None:
    await upload.shard(checksum)


@router.post("/shards/{checksum}/edits")
async def edit_shard(
    name: Name,
    checksum: Checksum,
    edit: messages.ShardEdit,
    catalogue: GuardedCatalogue,
    upload: TheUpload,
) -> messages.StoredFile:
    """Stage a copy with other labels or fewer images, so that no photo is sent twice."""

    def edited() -> bytes:
        file = _find_shard(catalogue, name, checksum)
        with catalogue.files.opening(file.id):
            shard = b"".join(catalogue.files.storage.read(file.id))
        return shards.edited(shard, checksum, edit.labels)

    content = await run_in_threadpool(edited)
    return messages.StoredFile(checksum=await upload.edited_shard(content, checksum))


@router.get("/weights")
def download_weights(
    name: Name,
    catalogue: OwnCatalogue,
    version: Annotated[int | None, Query(ge=1, lt=2**31)] = None,
) -> StreamingResponse:
    with catalogue.reading(name) as (session, model):
        file = session.get_one(File, find_version(session, model, version).file)
    return _download(catalogue, file)


@router.get("/shards/{checksum}")
def download_shard(name: Name, checksum: Checksum, catalogue: OwnCatalogue) -> StreamingResponse:
    return _download(catalogue, _find_shard(catalogue, name, checksum))


def _find_shard(catalogue: Catalogue, name: str, checksum: str) -> File:
    with catalogue.reading(name) as (session, model):
        file = contents.uploads(session, model, checksum).get(checksum)
    if file is None or not file.images:
        raise NotFoundError(f"Model {name!r} has no shard {checksum}.", "List its contents.")
    return file


def _download(catalogue: Catalogue, file: File) -> StreamingResponse:
    with catalogue.files.opening(file.id):  # before the status has left
        chunks = catalogue.files.storage.read(file.id)
        first = next(chunks, b"")
    return StreamingResponse(
        itertools.chain([first], chunks),
        media_type="application/octet-stream",
        headers={"Content-Length": str(file.size)},
    )
