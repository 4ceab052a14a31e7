"""The server's files: weights and shards, under one prefix for each model."""

import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import obstore
from obstore.store import LocalStore

from veilvit_server.tables import new_id

_CHUNK_BYTES = 2**20


class Storage:
    def __init__(self, data: Path) -> None:
        self._store = LocalStore(data.resolve() / "files", mkdir=True, automatic_cleanup=True)
        self.scratch = data / "scratch"
        self.scratch.mkdir(exist_ok=True)

    def add(self, model_id: str, kind: str, source: Path) -> str:
        """Store a file under a new name, which is returned. A stored file never changes."""
        name = f"{model_id}/{kind}-{new_id()}.safetensors"
        obstore.put(self._store, name, source)
        return name

    def read(self, name: str) -> Iterator[bytes]:
        stream = obstore.get(self._store, name).stream(min_chunk_size=_CHUNK_BYTES)
        return (bytes(chunk) for chunk in stream)

    def size(self, name: str) -> int:
        return obstore.head(self._store, name)["size"]

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            obstore.delete(self._store, name)

    def remove_model(self, model_id: str) -> None:
        for entry in obstore.list(self._store, model_id).collect():
            self.remove(entry["path"])

    @contextmanager
    def scratch_file(self) -> Iterator[Path]:
        """A path in a folder that is locked while in use, so that `sweep` spares it."""
        with (
            tempfile.TemporaryDirectory(dir=self.scratch) as folder,
            Path(folder, "lock").open("w") as lock,
        ):
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield Path(folder, "file")

    @contextmanager
    def local_copy(self, name: str) -> Iterator[Path]:
        with self.scratch_file() as path:
            with path.open("wb") as file:
                file.writelines(self.read(name))
            yield path

    def sweep(self) -> None:
        """Remove the scratch files of processes that were killed."""
        for path in self.scratch.glob("*/file"):
            with suppress(OSError), path.with_name("lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path.parent)
