"""The process that takes jobs from the queue and runs them."""

import logging
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from typing import NoReturn

from safetensors.torch import save_file
from sqlalchemy.exc import OperationalError

from veilvit_server import shards
from veilvit_server.database import Database
from veilvit_server.engine import load_network
from veilvit_server.jobs import JobQueue, Lease, LeaseLostError
from veilvit_server.settings import Settings
from veilvit_server.storage import Storage
from veilvit_shared.errors import VeilvitError
from veilvit_shared.hardware import choose_hardware
from veilvit_shared.messages import SPLITS, Progress
from veilvit_shared.training import fine_tune

_POLL_SECONDS = 0.3
_log = logging.getLogger("veilvit.trainer")


class Trainer:
    def __init__(self, settings: Settings) -> None:
        self._queue = JobQueue(Database(settings.data), settings.lease_seconds)
        self._storage = Storage(settings.data)
        self._hardware = choose_hardware(settings.precision)

    def run(self) -> NoReturn:
        self._storage.sweep()
        _log.info("Trainer ready, on %s", self._hardware)
        while True:
            if lease := self._queue.claim(str(self._hardware)):
                try:
                    self._attempt(lease)
                except LeaseLostError:
                    _log.info("Job %s was withdrawn", lease.job_id)
            else:
                time.sleep(_POLL_SECONDS)

    def _attempt(self, lease: Lease) -> None:
        _log.info("Job %s started", lease.job_id)
        try:
            with _Heartbeat(self._queue, lease) as heartbeat:
                self._train(lease, heartbeat)
        except LeaseLostError:
            raise
        except KeyboardInterrupt:
            with suppress(LeaseLostError):
                self._queue.give_back(lease)
            raise
        except Exception as error:
            known = isinstance(error, VeilvitError)
            self._queue.fail(lease, str(error) if known else f"{type(error).__name__}: {error}")
            _log.error("Job %s failed: %s", lease.job_id, error, exc_info=not known)
        else:
            _log.info("Job %s succeeded", lease.job_id)

    def _train(self, lease: Lease, heartbeat: "_Heartbeat") -> None:
        storage = self._storage
        with ExitStack() as files:
            train, validation = (
                shards.join(
                    (b"".join(storage.read(name)) for name in lease.shard_files[split]),
                    files.enter_context(tempfile.TemporaryFile(dir=storage.scratch)),
                    lease.network,
                )
                for split in SPLITS
            )
            network = load_network(storage, lease.network, lease.base_file)
            best, progress = fine_tune(
                network, train, validation, lease.request.recipe, self._hardware, heartbeat.report
            )
        with storage.scratch_file() as path:
            save_file(best, path)
            trained = storage.add(lease.model_id, "trained", path)
        try:
            replaced = self._queue.publish(lease, trained, progress.model_dump())
        except LeaseLostError:
            storage.remove(trained)
            raise
        if replaced:
            storage.remove(replaced)


class _Heartbeat(threading.Thread):
    """Renews a lease and stores the latest progress, however long one step takes."""

    def __init__(self, queue: JobQueue, lease: Lease) -> None:
        super().__init__(daemon=True)
        self._queue, self._lease = queue, lease
        self._progress = Progress()
        self._ended = threading.Event()

    def __enter__(self) -> "_Heartbeat":
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        self.join()

    def run(self) -> None:
        while not self._ended.wait(min(0.5, self._queue.lease_seconds / 4)):
            try:
                self._queue.renew(self._lease, self._progress.model_dump())
            except LeaseLostError:
                self._ended.set()
            except OperationalError as error:
                _log.warning("Can't renew the lease of job %s: %s", self._lease.job_id, error.orig)

    def report(self, progress: Progress) -> None:
        if self._ended.is_set():
            raise LeaseLostError
        self._progress = progress
