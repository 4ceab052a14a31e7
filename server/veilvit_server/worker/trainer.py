"""The process that takes jobs from the queue and runs them, alone or in a group."""

import errno
import logging
import re
import threading
import time
from contextlib import suppress
from typing import NoReturn, Self

import torch
from obstore.exceptions import BaseError as BucketError
from safetensors.torch import save_file
from sqlalchemy.exc import OperationalError

from veilvit_server.serving.loaded_models import load_weights
from veilvit_server.settings import Settings
from veilvit_server.store import shards
from veilvit_server.store.database import Database
from veilvit_server.store.files import Files, missing_files
from veilvit_server.store.jobs import JobQueue, Lease, LeaseLostError
from veilvit_server.store.storage import Storage
from veilvit_server.worker.calibration import calibrate
from veilvit_server.worker.comparison import compare, right_answers
from veilvit_server.worker.preparation import prepare_next
from veilvit_shared.errors import NotFoundError, RevisionError, TrainingError
from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.hardware import choose_hardware
from veilvit_shared.nn.network import TileNetwork, Weights
from veilvit_shared.protocol.messages import Comparison, Progress, Serving
from veilvit_shared.training.distributed import ProcessGroup
from veilvit_shared.training.examples import Examples
from veilvit_shared.training.loop import Callback, FineTuning, StoppedError

_POLL_SECONDS = 0.2
_OUTAGES = (OperationalError, BucketError)
_WITHDRAWN = (LeaseLostError, NotFoundError, RevisionError)
_NEVER = -1000  # a logit
_log = logging.getLogger("veilvit.trainer")


class Trainer:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._group = settings, ProcessGroup.join()
        self._files = files = Files(Database(settings), settings)
        self._queue, self._storage = JobQueue(files, settings), files.storage
        self._hardware = choose_hardware(settings.precision)

    def run(self) -> NoReturn:
        self._storage.sweep()
        _log.info("Trainer ready, on %s", self._hardware)
        while True:
            if lease := self._next_job():
                self._attempt(lease)
            else:
                time.sleep(_POLL_SECONDS)

    def _next_job(self) -> Lease | None:
        lease = None
        if self._group.is_main:
            processes = f" × {self._group.world_size}" if self._group.world_size > 1 else ""
            try:
                while prepare_next(self._files, self._hardware):
                    pass
                lease = self._queue.claim(f"{self._hardware}{processes}")
            except OperationalError as error:
                _log.warning("Can't reach the database: %s", error.orig)
                time.sleep(2)
        announced = self._group.broadcast(lease.model_dump_json() if lease else "")
        return Lease.model_validate_json(announced) if announced else None

    def _attempt(self, lease: Lease) -> None:
        about = {"job": lease.job_id}
        _log.info("Job started", extra=about)
        try:
            with _JobCallback(
                self._queue, lease, self._storage, self._settings, self._group
            ) as callback:
                self._train(lease, callback)
        except (StoppedError, *_WITHDRAWN):
            _log.info("Job withdrawn", extra=about)
        except KeyboardInterrupt:
            if (
                self._group.world_size == 1
            ):  # torchrun also stops a group for a death, which must count
                with suppress(LeaseLostError):
                    self._queue.give_back(lease)
            raise
        except Exception as error:
            cause, in_group = _known_cause(error), self._group.world_size > 1
            if cause is None and isinstance(error, _OUTAGES + (RuntimeError,) * in_group):
                raise  # the job is not at fault, so it passes on as any dead trainer's does
            _log.error("Job failed: %s", error, extra=about, exc_info=cause is None)
            with suppress(LeaseLostError):
                self._queue.fail(lease, cause or f"{type(error).__name__}: {error}")
            if in_group and not isinstance(error, TrainingError):
                raise  # the others are waiting for this one, so torchrun must restart them all
        else:
            _log.info("Job succeeded", extra=about)

    def _train(self, lease: Lease, callback: "_JobCallback") -> None:
        storage, hardware = self._storage, self._hardware
        with shards.joined(storage, lease.shard_files, lease.network) as (train, validation):
            network, recipe = build_network(lease.network), lease.request.recipe
            # Classes may have been added since the upload.
            network.take(load_weights(storage, lease.base_file) | network.blank_head())
            progress = FineTuning(
                network, train, validation, recipe, hardware, callback, self._group
            ).run()
            if not self._group.is_main:
                return
            set_size = calibrate(network, network.set_size(recipe), validation, hardware)
            serving = Serving(set_size=set_size)
            _rule_out_empty_classes(network, train, validation)
            comparison = self._compare(lease, network, serving, validation)
        with storage.scratch_file() as path:
            save_file(network.state_dict(), path)
            images = len(train.labels) + len(validation.labels)
            self._queue.publish(lease, path, progress, serving, images, comparison)

    def _compare(
        self, lease: Lease, network: TileNetwork, serving: Serving, validation: Examples
    ) -> Comparison | None:
        if (served := self._queue.served(lease)) is None:
            return None
        try:
            earlier = build_network(served.network, load_weights(self._storage, served.file))
        except FileNotFoundError:  # then any version is better
            return None
        return compare(
            served.number,
            right_answers(earlier, served.serving.set_size, validation, self._hardware),
            right_answers(network, serving.set_size, validation, self._hardware),
        )


def _rule_out_empty_classes(network: TileNetwork, *splits: Examples) -> None:
    """A class keeps its number when its last photo goes, and must then never be the answer."""
    seen = {label for examples in splits for label in examples.labels.tolist()}
    empty = [label for label in range(network.spec.classes) if label not in seen]
    network.head.weight.data[empty], network.head.bias.data[empty] = 0, _NEVER


class _JobCallback(Callback):
    """Keeps a job's lease, progress and checkpoint, however long one step takes."""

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
        self._saved = time.monotonic()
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
        file = self._lease.checkpoint_file
        return load_weights(self._storage, file) if file else None

    def wants_checkpoint(self) -> bool:
        return self._is_main and time.monotonic() - self._saved >= self._settings.checkpoint_seconds

    def save_checkpoint(self, checkpoint: Weights) -> None:
        try:
            with self._storage.scratch_file() as path:
                save_file(checkpoint, path)
                self._queue.save_checkpoint(self._lease, path)
        except _WITHDRAWN:
            self._ended.set()  # so that a group stops together
        except _OUTAGES as error:
            _log.warning("Can't save a checkpoint: %s", error)
        self._saved = time.monotonic()

    def _beat(self) -> None:
        while self._is_main and not self._ended.wait(min(0.5, self._settings.lease_seconds / 4)):
            try:
                self._queue.renew(self._lease, self._progress)
            except LeaseLostError:
                self._ended.set()
            except OperationalError as error:
                _log.warning("Can't renew a lease: %s", error.orig)


def _known_cause(error: Exception) -> str | None:
    text = str(error).lower()  # torch, safetensors and SQLite give these only as text
    if isinstance(error, TrainingError):
        return str(error)
    if isinstance(error, FileNotFoundError):
        return str(missing_files())
    if getattr(error, "errno", None) == errno.ENOSPC or re.search("no space left|is full", text):
        return "The server's disk is full. Its operator must free some space."
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "alloc" in text:
        return "The trainer ran out of memory. Choose a smaller backbone, or a larger server."
    return None
