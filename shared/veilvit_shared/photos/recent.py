"""A client's memory of the scenes that it sent last, shared by all its runs and processes."""

import hashlib
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from veilvit_shared.cipher.tiling import Pixels
from veilvit_shared.errors import InputError
from veilvit_shared.photos.scenes import THUMBNAIL, Fingerprint, Floats

KEPT_SCENES = 500
_SEED_BYTES = 32
_SAME_COLOURS = 3  # levels of 255
_SET_UP = """
    PRAGMA synchronous = OFF; PRAGMA secure_delete = ON; PRAGMA journal_mode = TRUNCATE;
    CREATE TABLE IF NOT EXISTS scenes (id BLOB PRIMARY KEY, used REAL, colours BLOB, sealed BLOB);
    CREATE INDEX IF NOT EXISTS by_use ON scenes (used, id, colours);
"""


class Scene(NamedTuple):
    seed: bytes
    grey: Pixels


class RecentScenes:
    """Kept at `path`, or else only in memory. Without the `secret`, no scene can be read back."""

    def __init__(self, path: Path | None, secret: str) -> None:
        self._path, self._secret = path, secret.encode()
        self._lock, self._opened = threading.Lock(), False
        self._database: sqlite3.Connection

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The other methods are called within this, so that two shots can't both come first."""
        try:
            with self._lock, self._open():
                self._database.execute("BEGIN IMMEDIATE")
                yield
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"Can't use {self._path}, which remembers recent scenes ({error}).",
                "Delete it if it is damaged, or set VEILVIT_HOME to a folder that you can write.",
            ) from None

    def candidates(self, colours: Floats, alike: int, latest: int) -> list[Scene]:
        """So many of those that are most `alike` in colour, and then of the `latest`."""
        rows = self._database.execute("SELECT id, colours FROM scenes ORDER BY used").fetchall()
        known = np.frombuffer(b"".join(row[1] for row in rows), "<f4").reshape(-1, len(colours))
        nearest = np.square(known - colours).sum(axis=1).argsort()[:alike].tolist()
        chosen = dict.fromkeys([*nearest, *range(len(rows))[::-1][:latest]])
        return [self._scene(rows[number][0]) for number in chosen]

    def touch(self, seed: bytes) -> bool:
        """Mark a scene as used now, if it is known."""
        update = "UPDATE scenes SET used = ? WHERE id = ?"
        return self._database.execute(update, (time.time(), _id_of(seed))).rowcount > 0

    def add(self, seed: bytes, scene: Fingerprint) -> None:
        sealed = self._masked(identifier := _id_of(seed), seed + scene.grey.tobytes())
        row = (identifier, time.time(), scene.colours.astype("<f4").tobytes(), sealed)
        self._database.execute("INSERT INTO scenes VALUES (?, ?, ?, ?)", row)
        oldest = f"SELECT id FROM scenes ORDER BY used DESC LIMIT -1 OFFSET {KEPT_SCENES}"
        self._database.execute(f"DELETE FROM scenes WHERE id IN ({oldest})")

    def forget(self, colours: Floats | None) -> None:
        """The scenes that match a row of `colours`, or all of them if those are not known."""
        for identifier, own in self._database.execute("SELECT id, colours FROM scenes").fetchall():
            gaps = 0 if colours is None else abs(np.frombuffer(own, "<f4") - colours).mean(axis=1)
            if np.min(gaps) < _SAME_COLOURS:
                self._database.execute("DELETE FROM scenes WHERE id = ?", [identifier])

    def close(self) -> None:
        with self._lock:
            if self._opened:
                self._database.close()
            self._opened = False

    def _open(self) -> sqlite3.Connection:
        if not self._opened:
            if self._path:
                for folder in (self._path.parent.parent, self._path.parent):
                    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._path.touch(mode=0o600)
            self._database = sqlite3.connect(
                self._path or ":memory:", timeout=60, check_same_thread=False
            )
            self._database.executescript(_SET_UP)
            self._opened = True
        return self._database

    def _scene(self, identifier: bytes) -> Scene:
        [(sealed,)] = self._database.execute("SELECT sealed FROM scenes WHERE id = ?", [identifier])
        plain = self._masked(identifier, sealed)
        grey = np.frombuffer(plain, np.uint8, offset=_SEED_BYTES).reshape(THUMBNAIL, THUMBNAIL)
        return Scene(plain[:_SEED_BYTES], grey)

    def _masked(self, identifier: bytes, content: bytes) -> bytes:
        """Its own inverse. Each id has one content, so no part of the stream is used twice."""
        stream = hashlib.shake_256(self._secret + identifier).digest(len(content))
        return (np.frombuffer(content, np.uint8) ^ np.frombuffer(stream, np.uint8)).tobytes()


def _id_of(seed: bytes) -> bytes:
    return hashlib.sha256(seed).digest()
