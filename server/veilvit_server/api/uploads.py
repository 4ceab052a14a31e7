"""Taking a file in: streamed to scratch space, checked, and then stored by its checksum."""

import hashlib
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from fastapi import Request
from fastapi.concurrency import contextmanager_in_threadpool, run_in_threadpool

from veilvit_server.api.dependencies import GuardedCatalogue, Name
from veilvit_server.store.contents import uploads
from veilvit_server.store.files import discard
from veilvit_server.store.shards import Counts, check_shard
from veilvit_server.store.tables import File
from veilvit_shared.errors import ConflictError, RefusedError, TooLargeError
from veilvit_shared.nn.architectures import weights_bytes, weights_problem
from veilvit_shared.protocol.messages import NetworkSpec

_MAX_HEADER = 2**20  # parsed, it takes many times its size


class Upload:
    """A file on its way to one model."""

    def __init__(self, name: Name, request: Request, catalogue: GuardedCatalogue) -> None:
        self._request, self._catalogue, self._files = request, catalogue, catalogue.files
        with catalogue.reading(name) as (_, self._model):
            self._spec = NetworkSpec(**self._model.network)

    async def shard(self, checksum: str) -> None:
        await self._receive(checksum, self._size(), self._request.stream(), self._check_shard)

    async def edited_shard(self, content: bytes, source: str) -> str:
        """It does not count against the quota, or an owner who is at it could erase nothing."""

        async def chunks() -> AsyncIterator[bytes]:
            yield content

        checksum = await run_in_threadpool(lambda: hashlib.sha256(content).hexdigest())
        await self._receive(checksum, len(content), chunks(), self._check_shard, source=source)
        return checksum

    async def weights(self, checksum: str, classes: int | None, *, as_base: bool = False) -> None:
        spec = self._spec.with_classes(classes or self._spec.classes)

        def check(path: Path) -> Counts:
            if problem := weights_problem(spec, path):
                raise RefusedError(f"The weights don't fit model {self._model.name!r}: {problem}.")
            return Counts(0, spec.classes)

        if self._size() > weights_bytes(spec):
            raise TooLargeError(f"The weights are too large for model {self._model.name!r}.")
        await self._receive(checksum, self._size(), self._request.stream(), check, as_base=as_base)

    def _size(self) -> int:
        if "content-length" not in self._request.headers:
            raise RefusedError("An upload must state its size.", "Send Content-Length.")
        return int(self._request.headers["content-length"])

    def _check_shard(self, path: Path) -> Counts:
        return check_shard(self._spec, path)

    async def _receive(
        self,
        checksum: str,
        size: int,
        chunks: AsyncIterator[bytes],
        check: Callable[[Path], Counts],
        source: str | None = None,
        as_base: bool = False,
    ) -> None:
        files, digest = self._files, hashlib.sha256()
        reserved = files.reserved(self._model.id, size, within_quota=not source, sha256=checksum)
        async with contextmanager_in_threadpool(reserved) as file:
            with files.storage.scratch_file() as path:
                with path.open("wb") as draft:
                    async for chunk in chunks:
                        digest.update(chunk)
                        await run_in_threadpool(draft.write, chunk)
                if digest.hexdigest() != checksum:
                    raise RefusedError("The upload does not match its checksum.", "Send it again.")
                with path.open("rb") as draft:
                    if path.stat().st_size > int.from_bytes(draft.read(8), "little") > _MAX_HEADER:
                        raise TooLargeError("The file's safetensors header is over 1 MiB.")
                counts = await run_in_threadpool(check, path)
                await run_in_threadpool(self._keep, file, path, counts, source, as_base)

    def _keep(
        self, file: str, path: Path, counts: Counts, source: str | None, as_base: bool
    ) -> None:
        with self._files.keeping({file: path}) as session:
            model = self._catalogue.find(session, self._model.name)  # it may have changed since
            row = session.get_one(File, file)
            if as_base and model.base_file:
                if session.get_one(File, model.base_file).sha256 != row.sha256:
                    raise ConflictError(f"Model {model.name!r} already has other weights.")
                discard(session, file)
            elif as_base:
                model.base_file = file
            elif earlier := uploads(session, model, row.sha256).get(str(row.sha256)):
                earlier.source = source or earlier.source
                discard(session, file)
            else:
                row.images, row.classes, row.source = *counts, source
                row.remove_after = time.time() + 3600 * self._catalogue.settings.abandon_hours
