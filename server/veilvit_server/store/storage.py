"""Where files lie: in a folder or an S3 bucket. A stored file is whole, and never changes."""

import fcntl
import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from veilvit_shared.errors import BusyError

CHUNK_BYTES = 2**20


class BucketError(BusyError):
    """The bucket can't be used. Its message is for the operator alone."""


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

    @abstractmethod
    def check(self) -> None:
        """It raises if the place for the files can't be reached."""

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

    def check(self) -> None:
        self._root.stat()

    def put(self, file: str, source: Path) -> None:
        _sync(source)
        shutil.move(source, self._root / file_name(file))
        _sync(self._root)

    def read(self, file: str) -> Iterator[bytes]:
        with (self._root / file_name(file)).open("rb") as opened:
            while chunk := opened.read(CHUNK_BYTES):
                yield chunk

    def names(self) -> set[str]:
        return {path.stem for path in self._root.glob(file_name("*"))}

    def local(self, file: str) -> AbstractContextManager[Path]:
        return nullcontext(self._root / file_name(file))

    def remove(self, *files: str) -> None:
        for file in files:
            (self._root / file_name(file)).unlink(missing_ok=True)


def file_name(file: str) -> str:
    return f"{file}.safetensors"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
