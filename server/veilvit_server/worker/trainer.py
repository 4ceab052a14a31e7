"""The process that takes jobs from the queue and runs them, alone or in a group."""

import errno
import logging
import re
import time
from contextlib import suppress
from typing import NoReturn

import torch
from safetensors.torch import save_file
from sqlalchemy.exc import OperationalError

from veilvit_server.serving.loaded_models import load_weights
from veilvit_server.settings import Settings
from veilvit_server.store import shards
from veilvit_server.store.database import Database
from veilvit_server.store.files import Files, missing_files
from veilvit_server.store.jobs import JobQueue, Lease, LeaseLostError
from veilvit_server.worker.calibration import calibrate, features_of
from veilvit_server.worker.comparison import Right, compare, right_answers
from veilvit_server.worker.job_callback import OUTAGES, WITHDRAWN, JobCallback
from veilvit_server.worker.preparation import prepare_next
from veilvit_shared.errors import TrainingError
from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.hardware import choose_hardware, gpu_problem
from veilvit_shared.nn.network import TileNetwork
from veilvit_shared.protocol.messages import Comparison, Serving
from veilvit_shared.training.distributed import ProcessGroup
from veilvit_shared.training.examples import Examples
from veilvit_shared.training.loop import FineTuning, StoppedError

_POLL_SECONDS = 0.2
_NEVER = -1000  # a logit
_log = logging.getLogger("veilvit.trainer")


class Trainer:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._group = settings, ProcessGroup.join()
        self._files = files = Files(Database(settings), settings)
        self._queue, self._storage = JobQueue(files, settings), files.storage
        self._hardware = choose_hardware(settings.precision)

    def run(self) -> NoReturn:
        self._storage.check()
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
                    self._exit_if_the_gpu_is_lost()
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
            with JobCallback(
                self._queue, lease, self._storage, self._settings, self._group
            ) as callback:
                self._train(lease, callback)
        except (StoppedError, *WITHDRAWN):
            _log.info("Job withdrawn", extra=about)
        except KeyboardInterrupt:
            # torchrun also stops a group for a death, which must count.
            if self._group.world_size == 1:
                with suppress(LeaseLostError):
                    self._queue.give_back(lease, "Its trainer was stopped")
            raise
        except Exception as error:
            self._exit_if_the_gpu_is_lost()
            cause, in_group = _known_cause(error), self._group.world_size > 1
            if cause is None and isinstance(error, OUTAGES + (RuntimeError,) * in_group):
                raise  # the job is not at fault, so it passes on as any dead trainer's does
            _log.error("Job failed: %s", error, extra=about, exc_info=cause is None)
            with suppress(LeaseLostError):
                self._queue.fail(lease, cause or f"{type(error).__name__}: {error}")
            if in_group and not isinstance(error, TrainingError):
                raise  # the others are waiting for this one, so torchrun must restart them all
        else:
            _log.info("Job succeeded", extra=about)

    def _exit_if_the_gpu_is_lost(self) -> None:
        """After some errors, CUDA fails for as long as the process lives."""
        if self._hardware.is_gpu and (problem := gpu_problem()):
            raise TrainingError(f"The GPU no longer works: {problem}.", "Start the trainer again.")

    def _train(self, lease: Lease, callback: JobCallback) -> None:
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
            size = network.set_size(recipe)
            size, familiarity, features = calibrate(network, size, train, validation, hardware)
            _rule_out_empty_classes(network, train, validation)
            right = right_answers(network, features, validation)
            comparison = self._compare(lease, right, validation)
        with storage.scratch_file() as weights, storage.scratch_file() as familiar:
            save_file(network.state_dict(), weights)
            save_file(familiarity.tensors(), familiar)
            images, serving = len(train.labels) + len(validation.labels), Serving(set_size=size)
            self._queue.publish(lease, weights, familiar, progress, serving, images, comparison)

    def _compare(self, lease: Lease, right: Right, validation: Examples) -> Comparison | None:
        if (served := self._queue.served(lease)) is None:
            return None
        try:
            earlier = build_network(served.network, load_weights(self._storage, served.file))
        except FileNotFoundError:  # then any version is better
            return None
        features = features_of(earlier, served.serving.set_size, validation, self._hardware)
        return compare(served.number, right_answers(earlier, features, validation), right)


def _rule_out_empty_classes(network: TileNetwork, *splits: Examples) -> None:
    """A class keeps its number when its last photo goes, and must then never be the answer."""
    seen = {label for examples in splits for label in examples.labels.tolist()}
    empty = [label for label in range(network.spec.classes) if label not in seen]
    network.head.weight.data[empty], network.head.bias.data[empty] = 0, _NEVER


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
