"""What a trainer does for a job besides training: its lease, its checkpoints and taking turns."""

import logging
import math
import threading
import time
from typing import Self

from safetensors.torch import save_file
from sqlalchemy.exc import OperationalError, SQLAlchemyError

from veilvit_server.serving.loaded_models import load_weights
from veilvit_server.settings import Settings
from veilvit_server.store.jobs import JobQueue, Lease, LeaseLostError
from veilvit_server.store.storage import BucketError, Storage
from veilvit_shared.errors import NotFoundError, RevisionError
from veilvit_shared.nn.network import Weights
from veilvit_shared.protocol.messages import Progress
from veilvit_shared.training.distributed import ProcessGroup
from veilvit_shared.training.loop import Callback

OUTAGES = (OperationalError, BucketError)
WITHDRAWN = (LeaseLostError, NotFoundError, RevisionError)
_TURN_FOR_A_START = 4  # a turn lasts so many times as long as it took to fetch its files
_log = logging.getLogger("veilvit.trainer")


class JobCallback(Callback):
    """A thread renews the lease, however long one step takes."""

    def __init__(
        self,
        queue: JobQueue,
        lease: Lease,
        storage: Storage,
        settings: Settings,
        group: ProcessGroup,
    ) -> None:
        self._queue, self._lease, self._storage = queue, lease, storage
        self._settings, self._is_main = settings, group.is_main
        self._progress: Progress | None = None
        self._started = self._saved = time.monotonic()
        self._turn_ends, self._gives_way = math.inf, False
        self._ended = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        self._heartbeat.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        self._heartbeat.join()

    def on_step(self, progress: Progress) -> None:
        self._progress = progress

    def should_stop(self) -> bool:
        return self._ended.is_set()

    def load_checkpoint(self) -> Weights | None:
        start = (now := time.monotonic()) - self._started  # which every turn must repeat
        self._turn_ends = now + max(self._settings.turn_seconds, _TURN_FOR_A_START * start)
        file = self._lease.checkpoint_file
        return load_weights(self._storage, file) if file else None

    def wants_checkpoint(self) -> bool:
        due = time.monotonic() - self._saved >= self._settings.checkpoint_seconds
        return self._is_main and (due or self._gives_way)

    def save_checkpoint(self, checkpoint: Weights) -> None:
        try:
            with self._storage.scratch_file() as path:
                save_file(checkpoint, path)
                self._queue.save_checkpoint(self._lease, path)
            if self._gives_way and self._progress and self._progress.fraction < 1:
                self._queue.give_back(self._lease, "It gave another owner's job a turn")
                self._ended.set()
        except WITHDRAWN:
            self._ended.set()  # so that a group stops together
        except OUTAGES as error:
            _log.warning("Can't save a checkpoint: %s", error)
        self._saved, self._gives_way = time.monotonic(), False

    def _beat(self) -> None:
        while self._is_main and not self._ended.wait(min(0.5, self._settings.lease_seconds / 4)):
            try:
                self._queue.renew(self._lease, self._progress)
                if time.monotonic() > self._turn_ends:
                    self._gives_way = self._queue.is_owed_a_turn(self._lease)
            except LeaseLostError:
                self._ended.set()
            except SQLAlchemyError as error:
                _log.warning("Can't renew a lease: %s", getattr(error, "orig", error))
