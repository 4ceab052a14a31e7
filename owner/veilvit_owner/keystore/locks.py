"""Taking turns between processes, without waiting for ever on one that is suspended."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from veilvit_shared.errors import ConflictError

SILENCE_SECONDS = 20


@contextmanager
def locked(path: Path, what: str, tell: Callable[[str], None] | None = None) -> Iterator[None]:
    """The thread that holds it may take it again. Its holder shows by a file that it is at work."""
    lock, sign = FileLock(path, mode=0o600, is_singleton=True), path.with_suffix(".alive")
    last_sign, since = None, time.monotonic()
    while not _acquired(lock):
        if tell:
            tell(f"Waiting for another command that is changing {what}.")
            tell = None
        if sign.exists() and last_sign != (last_sign := sign.stat().st_mtime_ns):
            since = time.monotonic()
        if time.monotonic() - since > SILENCE_SECONDS:
            raise ConflictError(
                f"Another command is changing {what}, and seems to be suspended.",
                "Resume it or end it, and try again.",
            )
    done = threading.Event()

    def show_life() -> None:
        while not done.wait(SILENCE_SECONDS / 10):
            sign.touch(mode=0o600)

    threading.Thread(target=show_life, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        lock.release()


def _acquired(lock: FileLock) -> bool:
    try:
        lock.acquire(timeout=0.5)
    except Timeout:
        return False
    return True
