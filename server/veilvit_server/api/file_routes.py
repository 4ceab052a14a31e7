"""The owner's API for weights and shards, in both directions. Bodies are streamed."""

import hashlib
import pathlib
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Path, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from sqlalchemy import select
from sqlalchemy.orm import Session

from veilvit_server.api.dependencies import Name, OwnCatalogue
from veilvit_server.settings import MAX_KEPT_VERSIONS
from veilvit_server.store.catalogue import Catalogue, describe, shard_numbers
from veilvit_server.store.files import discard
from veilvit_server.store.shards import count_images
from veilvit_server.store.tables import File, Model, Shard, Version
from veilvit_server.store.versions import find_version
from veilvit_shared.errors import ConflictError, NotFoundError, RefusedError, TooLargeError
from veilvit_shared.nn.architectures import weights_bytes, weights_problem
from veilvit_shared.protocol import messages

router = APIRouter(prefix="/v1/models/{name}")
ShardNumber = Annotated[int, Path(ge=0, lt=messages.MAX_SHARDS)]
Record = Callable[[Session, Model, str, int], str]  # places a file, or names the one in its place
_MAX_HEADER = 2**20  # parsed, it takes many times its size
_BINARY: dict[str, Any] = {"requestBody": {"content": {"application/octet-stream": {}}}}


class Upload:
    """A body on its way into one of a model's places."""

    def __init__(
        self,
        name: Name,
        request: Request,
        catalogue: OwnCatalogue,
        checksum: Annotated[str, Header(alias=messages.CHECKSUM_HEADER, pattern="^[0-9a-f]{64}$")],
    ) -> None:
        self._request, self._files, self._checksum = request, catalogue.files, checksum
        self._model = catalogue.served(name)[0]
        self.spec = messages.NetworkSpec(**self._model.network)
        if "content-length" not in request.headers:
            raise RefusedError("An upload must state its size.", "Send Content-Length.")
        self.size = int(request.headers["content-length"])

    async def receive(self, check: Callable[[pathlib.Path], int], record: Record) -> None:
        """`check` counts a file's images."""
        files, digest = self._files, hashlib.sha256()
        file = await run_in_threadpool(files.reserve, self._model.id, self.size, within_quota=True)
        try:
            with files.storage.scratch_file() as path:
                with path.open("wb") as draft:
                    async for chunk in self._request.stream():
                        digest.update(chunk)
                        await run_in_threadpool(draft.write, chunk)
                if digest.hexdigest() != self._checksum:
                    raise RefusedError("The upload does not match its checksum.", "Send it again.")
                with path.open("rb") as draft:
                    if path.stat().st_size > int.from_bytes(draft.read(8), "little") > _MAX_HEADER:
                        raise TooLargeError("The file's safetensors header is over 1 MiB.")
                images = await run_in_threadpool(check, path)
                await run_in_threadpool(self._keep, file, path, images, record)
        except Exception:
            await run_in_threadpool(files.release, file)
            raise

    async def receive_weights(self, record: Record) -> None:
        def check(path: pathlib.Path) -> int:
            if problem := weights_problem(self.spec, path):
                raise RefusedError(f"The weights don't fit model {self._model.name!r}: {problem}.")
            return 0

        if self.size > weights_bytes(self.spec):
            raise TooLargeError(f"The weights are too large for model {self._model.name!r}.")
        await self.receive(check, record)

    def _keep(self, file: str, path: pathlib.Path, images: int, record: Record) -> None:
        with self._files.keeping({file: path}) as session:
            model = session.get_one(Model, self._model.id)
            if model.key_id != self._model.key_id:
                raise ConflictError(f"The keys of model {model.name!r} changed during the upload.")
            session.get_one(File, file).sha256 = self._checksum
            if (placed := record(session, model, file, images)) != file:
                if session.get_one(File, placed).sha256 != self._checksum:
                    raise ConflictError(f"Model {model.name!r} already has another file there.")
                discard(session, file)  # the same again, after a reply that was lost


TheUpload = Annotated[Upload, Depends()]


@router.put("/weights", status_code=204, openapi_extra=_BINARY)
async def upload_weights(upload: TheUpload) -> None:
    def record(_session: Session, model: Model, file: str, _images: int) -> str:
        model.base_file = model.base_file or file
        return model.base_file

    await upload.receive_weights(record)


@router.put("/versions/{number}", status_code=204, openapi_extra=_BINARY)
async def upload_version(number: Annotated[int, Path(ge=1, lt=2**30)], upload: TheUpload) -> None:
    """Trained weights under new keys, for a rotation."""

    def record(session: Session, model: Model, file: str, _images: int) -> str:
        if len(describe(session, model).versions) > MAX_KEPT_VERSIONS:
            raise ConflictError(f"Model {model.name!r} has too many versions.")
        return _first_in_place(session, Version(file=file), model_id=model.id, number=number)

    await upload.receive_weights(record)


@router.put("/shards/{split}/{number}", status_code=204, openapi_extra=_BINARY)
async def upload_shard(split: messages.Split, number: ShardNumber, upload: TheUpload) -> None:
    def record(session: Session, model: Model, file: str, images: int) -> str:
        shard = Shard(file=file, images=images)
        return _first_in_place(session, shard, model_id=model.id, split=split, number=number)

    await upload.receive(lambda path: count_images(upload.spec, path), record)


@router.get("/weights")
def download_weights(
    name: Name,
    catalogue: OwnCatalogue,
    version: Annotated[int | None, Query(ge=1, lt=2**31)] = None,
) -> StreamingResponse:
    with catalogue.reading(name) as (session, model):
        return _download(catalogue, session, find_version(session, model, version).file)


@router.get("/shards")
def list_shards(name: Name, catalogue: OwnCatalogue) -> messages.ShardList:
    with catalogue.reading(name) as (session, model):
        return messages.ShardList(shards=shard_numbers(session, model))


@router.get("/shards/{split}/{number}")
def download_shard(
    name: Name, split: messages.Split, number: ShardNumber, catalogue: OwnCatalogue
) -> StreamingResponse:
    with catalogue.reading(name) as (session, model):
        place = select(Shard.file).filter_by(model_id=model.id, split=split, number=number)
        if (file := session.scalar(place)) is None:
            raise NotFoundError(f"Model {name!r} has no {split} shard {number}.")
        return _download(catalogue, session, file)


def _first_in_place(session: Session, row: Shard | Version, **place: object) -> str:
    if earlier := session.scalar(select(type(row).file).filter_by(**place)):
        return earlier
    for column, value in place.items():
        setattr(row, column, value)
    session.add(row)
    return row.file


def _download(catalogue: Catalogue, session: Session, file: str) -> StreamingResponse:
    return StreamingResponse(
        catalogue.files.storage.read(file),
        media_type="application/octet-stream",
        headers={"Content-Length": str(session.get_one(File, file).size)},
    )
