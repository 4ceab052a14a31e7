"""Answers queries on a few threads, in batches of whatever is waiting.

A lone query gets every core. Under load each lane takes its own share of the cores instead,
which wastes no time on keeping them in step.
"""

import math
import threading
from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from veilvit_server.serving.loaded_models import LoadedModels, Servable
from veilvit_server.settings import MIB, Settings
from veilvit_server.store.storage import Storage
from veilvit_shared.nn.hardware import choose_hardware
from veilvit_shared.nn.network import Logits

_MOST_LANES = 4  # more would queue for the interpreter's lock


@dataclass(eq=False)
class _Query:
    model: Servable
    tiles: NDArray[np.uint8]
    rows: dict[int, Logits] = field(default_factory=dict)
    answer: Future[Logits] = field(default_factory=Future)


_Image = tuple[_Query, int]


class Engine:
    def __init__(self, storage: Storage, settings: Settings) -> None:
        self.hardware = choose_hardware(settings.precision)
        self.models = LoadedModels(storage, self.hardware, settings.model_memory_mb * MIB)
        self._cores = torch.get_num_threads()
        self._lanes = 1 if self.hardware.device.type == "cuda" else min(self._cores, _MOST_LANES)
        self._free_lanes = self._lanes
        self._waiting: deque[_Image] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._threads = [
            threading.Thread(target=self._work, args=[lane == 0], daemon=True)
            for lane in range(self._lanes)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def waiting_images(self) -> int:
        return len(self._waiting)

    def submit(self, model: Servable, tiles: NDArray[np.uint8]) -> Future[Logits]:
        """The gate bounds how much can wait."""
        query = _Query(model, tiles)
        with self._changed:
            self._waiting.extend((query, row) for row in range(len(tiles)))
            self._changed.notify_all()
        return query.answer

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _work(self, first: bool) -> None:
        def has_work() -> bool:
            # Only the first lane starts alone. OpenMP is slow to wake when two hold every core.
            called = first or self._free_lanes < self._lanes
            return bool(self._waiting and self._free_lanes and called)

        threads = torch.get_num_threads()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or has_work())
                if self._closed:
                    return
                batch = self._take_batch()
                alone = not self._waiting and self._free_lanes == self._lanes
                lanes = self._lanes if alone else 1
                self._free_lanes -= lanes
                self._changed.notify_all()
            if threads != (wanted := self._cores * lanes // self._lanes):
                torch.set_num_threads(threads := wanted)  # for this thread alone
            try:
                self._answer(batch)
            finally:
                with self._changed:
                    self._free_lanes += lanes
                    self._changed.notify_all()

    def _take_batch(self) -> list[_Image]:
        """The oldest image and the next ones for its model, leaving other lanes their share."""
        most = min(self.hardware.query_batch, math.ceil(len(self._waiting) / self._lanes))
        batch = [self._waiting.popleft()]
        file = batch[0][0].model.file
        while len(batch) < most and self._waiting[0][0].model.file == file:
            batch.append(self._waiting.popleft())
        return batch

    def _answer(self, batch: list[_Image]) -> None:
        try:
            runner = self.models.get(batch[0][0].model)
            logits = runner(np.stack([query.tiles[row] for query, row in batch]))
        except Exception as error:
            for query, _ in batch:
                with suppress(InvalidStateError):
                    query.answer.set_exception(error)
            return
        for (query, row), scores in zip(batch, logits, strict=True):
            query.rows[row] = scores
            if len(query.rows) == len(query.tiles):
                with suppress(InvalidStateError):  # another lane was first, or the client has gone
                    query.answer.set_result(np.stack([query.rows[n] for n in sorted(query.rows)]))
