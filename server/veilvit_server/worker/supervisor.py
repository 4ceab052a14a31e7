"""Keeps one trainer process alive beside the API, and no longer than the API."""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_GRACE_SECONDS = 8
_log = logging.getLogger("veilvit.server")


@contextmanager
def supervised_trainer(data: Path) -> Iterator[None]:
    stopping = threading.Event()
    thread = threading.Thread(target=_keep_running, args=(data, stopping))
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def stop_with_parent() -> None:
    """In the trainer: stop when standard input closes, as it does however the API ends."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _keep_running(data: Path, stopping: threading.Event) -> None:
    command = [sys.executable, "-m", "veilvit_server", "worker", f"--data={data}", "--supervised"]
    while not stopping.is_set():
        # Its own group keeps Ctrl-C from it. In a session of its own, Linux would ignore its nice.
        with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as trainer:
            while trainer.poll() is None and not stopping.wait(0.5):
                pass
            trainer.terminate()
            try:
                trainer.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                trainer.kill()
        if not stopping.wait(1):
            _log.warning("The trainer ended with status %s; starting another", trainer.returncode)
