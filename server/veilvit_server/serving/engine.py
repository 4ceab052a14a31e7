"""Answers queries on a few threads, with the time shared equally among the owners who wait.

A lone query gets every core. Under load each lane takes a core of its own instead, which wastes no
time on keeping them in step. On a processor, a spare lane takes an owner's only image if it would
otherwise wait for another owner's.
"""

import threading
import time
from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from prometheus_client import Counter

from veilvit_server.serving.compiled import Lane
from veilvit_server.serving.loaded_models import LoadedModels
from veilvit_server.serving.runner import Runner
from veilvit_server.settings import MIB, Settings
from veilvit_server.store.storage import Storage
from veilvit_shared.errors import BusyError
from veilvit_shared.nn.hardware import choose_hardware
from veilvit_shared.protocol.inference import Outputs

_SECONDS = Counter("veilvit_network_seconds", "Time spent running models, summed over the lanes")
_PACE_WEIGHT = 0.2  # of the latest batch, in the running mean


@dataclass(eq=False)
class _Query:
    runner: Runner
    tiles: NDArray[np.uint8]
    rows: dict[int, Outputs] = field(default_factory=dict)
    answer: Future[Outputs] = field(default_factory=Future)


_Image = tuple[_Query, int]


@dataclass
class _Queue:
    """One owner's."""

    images: deque[_Image] = field(default_factory=deque)
    running: int = 0  # batches
    pace: float = 0  # the seconds of all lanes that an image takes
    used: float = 0  # such seconds so far; whoever has used least goes next


class Engine:
    def __init__(self, storage: Storage, settings: Settings) -> None:
        self.hardware = choose_hardware(settings.precision)
        self._longest_wait = settings.queue_seconds
        self._lanes = 1 if self.hardware.is_gpu else torch.get_num_threads()
        self._batch = self.hardware.batch if self.hardware.is_gpu else 1
        self.models = LoadedModels(storage, self.hardware, settings.model_memory_mb * MIB)
        self._queues: dict[str, _Queue] = {}
        self._waiting: dict[str, _Queue] = {}  # those that hold images
        self._running: list[Lane] = []
        self._turn = 0.0
        self._changed = threading.Condition()
        self._closed = False
        threads = self._lanes if self.hardware.is_gpu else self._lanes + 1
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    @property
    def waiting_images(self) -> int:
        with self._changed:
            return sum(len(queue.images) for queue in self._waiting.values())

    def check_room(self, owner: str) -> None:
        """An owner whose next query would wait too long is refused."""
        queue = self._waiting.get(owner)
        if queue and len(queue.images) * queue.pace * len(self._waiting) > self._longest_wait:
            raise BusyError("The server has too many queries waiting.", "Try again shortly.")

    def submit(self, owner: str, runner: Runner, tiles: NDArray[np.uint8]) -> Future[Outputs]:
        """Cancel the answer, and the images that still wait are dropped."""
        query = _Query(runner, tiles)
        with self._changed:
            self.check_room(owner)
            queue = self._waiting[owner] = self._queues.setdefault(owner, _Queue())
            queue.used = max(queue.used, self._turn)  # idle time is not saved up
            queue.images.extend((query, row) for row in range(len(tiles)))
            self._changed.notify(len(tiles))
        return query.answer

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while self._take_a_turn():
            pass

    def _take_a_turn(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._next())
            if self._closed or not (turn := self._next()):
                return False
            owner, queue = turn
            batch = self._take_batch(queue.images)
            if not queue.images:
                del self._waiting[owner]
            if not batch:
                return True
            full = len(self._running) - self._running.count("spare") >= self._lanes
            lane: Lane = "spare" if full else "shared"
            if not (self._waiting or self._running):
                lane = "lone"
            self._running.append(lane)
            self._turn = queue.used
            queue.running += 1
            queue.used += len(batch) * queue.pace
        pace = _answer(batch, lane) / len(batch) / (1 if lane == "lone" else self._lanes)
        with self._changed:
            self._running.remove(lane)
            queue.running -= 1
            queue.pace += (_PACE_WEIGHT if queue.pace else 1) * (pace - queue.pace)
            if self._waiting:  # the end of a spare turn frees two lanes
                self._changed.notify()
        return True

    def _next(self) -> tuple[str, _Queue] | None:
        """The owner whose turn it is, if there is a lane for them."""
        waiting = self._waiting.items()
        turn = min(waiting, key=lambda item: (item[1].used, item[1].running), default=None)
        if turn and turn[1].running + len(turn[1].images) == 1:
            return turn
        # The spare lane counts twice, which leaves a core for the rest of its query's way.
        return turn if len(self._running) + self._running.count("spare") < self._lanes else None

    def _take_batch(self, images: deque[_Image]) -> list[_Image]:
        """The oldest image that is still wanted, and the next ones for its model."""
        batch: list[_Image] = []
        while images and len(batch) < self._batch:
            if batch and images[0][0].runner is not batch[0][0].runner:
                break
            if not (image := images.popleft())[0].answer.done():
                batch.append(image)
        return batch


def _answer(batch: list[_Image], lane: Lane) -> float:
    """It gives the seconds that the model took."""
    started = time.monotonic()
    try:
        outputs = batch[0][0].runner(np.stack([query.tiles[row] for query, row in batch]), lane)
    except Exception as error:
        for query, _ in batch:
            with suppress(InvalidStateError):
                query.answer.set_exception(error)
        return time.monotonic() - started
    _SECONDS.inc(seconds := time.monotonic() - started)
    for number, (query, row) in enumerate(batch):
        query.rows[row] = {name: values[number] for name, values in outputs.items()}
        if len(query.rows) == len(query.tiles):
            with suppress(InvalidStateError):  # another lane was first, or the client has gone
                rows = [query.rows[n] for n in range(len(query.tiles))]
                query.answer.set_result({n: np.stack([r[n] for r in rows]) for n in outputs})
    return seconds
