"""Where files lie: in a folder or an S3 bucket. A stored file is whole, and never changes."""

import fcntl
import os
import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import obstore
from obstore.store import S3Store

from veilvit_server.settings import Settings
from veilvit_shared.protocol.messages import MAX_SHARD_BYTES

_CHUNK_BYTES = 2**20


class Storage(ABC):
    def __init__(self, data: Path) -> None:
        self.scratch = data / "scratch"

    @abstractmethod
    def put(self, file: str, source: Path) -> None:
        """`source` must be a scratch file, and is used up."""

    @abstractmethod
    def read(self, file: str) -> Iterator[bytes]:
        """A file that is not there raises FileNotFoundError, at the first chunk or before."""

    @abstractmethod
    def names(self) -> set[str]: ...

    @abstractmethod
    def local(self, file: str) -> AbstractContextManager[Path]:
        """A path to read the file from."""

    @abstractmethod
    def remove(self, *files: str) -> None: ...

    @contextmanager
    def scratch_file(self) -> Iterator[Path]:
        """A path in a folder that is locked while in use, so that `sweep` spares it."""
        with (
            tempfile.TemporaryDirectory(dir=self.scratch) as folder,
            Path(folder, "lock").open("w") as lock,
        ):
            fcntl.flock(lock, fcntl.LOCK_EX)
            Path(folder, "locked").touch()
            yield Path(folder, "file")

    def sweep(self) -> None:
        """Remove the scratch files of processes that were killed."""
        with suppress(FileNotFoundError):  # a folder may go as it is searched
            for path in self.scratch.glob("*/locked"):
                with suppress(OSError), path.with_name("lock").open("r+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path.parent)


class Folder(Storage):
    def __init__(self, data: Path) -> None:
        super().__init__(data)
        self._root = data / "files"

    def put(self, file: str, source: Path) -> None:
        _sync(source)
        shutil.move(source, self._root / _name(file))
        _sync(self._root)

    def read(self, file: str) -> Iterator[bytes]:
        with (self._root / _name(file)).open("rb") as opened:
            while chunk := opened.read(_CHUNK_BYTES):
                yield chunk

    def names(self) -> set[str]:
        return {path.stem for path in self._root.glob(_name("*"))}

    def local(self, file: str) -> AbstractContextManager[Path]:
        return nullcontext(self._root / _name(file))

    def remove(self, *files: str) -> None:
        for file in files:
            (self._root / _name(file)).unlink(missing_ok=True)


class Bucket(Storage):
    def __init__(self, data: Path, url: str) -> None:
        super().__init__(data)
        # Once it is given any client option, obstore reads none from the environment.
        plain = os.environ.get("AWS_ALLOW_HTTP", "").lower() in ("1", "true")
        self._store = S3Store.from_url(url, client_options={"timeout": "1h", "allow_http": plain})

    def put(self, file: str, source: Path) -> None:
        # Photos go in one piece, since the parts of an interrupted upload outlive `delete`.
        in_parts = source.stat().st_size > MAX_SHARD_BYTES
        obstore.put(self._store, _name(file), source, use_multipart=in_parts, max_concurrency=4)

    def read(self, file: str) -> Iterator[bytes]:
        stream = obstore.get(self._store, _name(file)).stream(min_chunk_size=_CHUNK_BYTES)
        return (bytes(chunk) for chunk in stream)

    def names(self) -> set[str]:
        # A bucket may hold other things too, so only names of our own making count.
        paths = (
            each["path"] for page in obstore.list(self._store, chunk_size=1000) for each in page
        )
        return {path[:32] for path in paths if re.fullmatch(_name("[0-9a-f]{32}"), path)}

    @contextmanager
    def local(self, file: str) -> Iterator[Path]:
        with self.scratch_file() as path:
            with path.open("wb") as copy:
                copy.writelines(self.read(file))
            yield path

    def remove(self, *files: str) -> None:
        with suppress(FileNotFoundError):
            obstore.delete(self._store, [_name(file) for file in files])


def open_storage(settings: Settings) -> Storage:
    url = settings.files_url
    for folder in ("scratch",) if url else ("scratch", "files"):
        (settings.data / folder).mkdir(exist_ok=True)
    return Bucket(settings.data, url) if url else Folder(settings.data)


def _name(file: str) -> str:
    return f"{file}.safetensors"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
