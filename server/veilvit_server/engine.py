"""Answers queries on one thread, in batches of whatever is waiting."""

import asyncio
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from safetensors.torch import load_file

from veilvit_server.settings import Settings
from veilvit_server.storage import Storage
from veilvit_shared.errors import BusyError
from veilvit_shared.hardware import choose_hardware
from veilvit_shared.messages import NetworkSpec
from veilvit_shared.network import TileNetwork

Logits = NDArray[np.float32]


def load_network(storage: Storage, spec: NetworkSpec, file: str) -> TileNetwork:
    with storage.local_copy(file) as path:
        return TileNetwork(spec, {name: t.clone() for name, t in load_file(path).items()})


@dataclass(eq=False)
class _Waiting:
    file: str
    spec: NetworkSpec
    tiles: NDArray[np.uint8]
    answer: "asyncio.Future[Logits]"


class Engine:
    def __init__(self, storage: Storage, settings: Settings) -> None:
        self._storage, self._settings = storage, settings
        self.hardware = choose_hardware(settings.precision)
        # Larger batches fall out of a processor's cache, and only add to the wait.
        self._batch_images = 64 if self.hardware.device.type == "cuda" else 8
        self._networks: OrderedDict[str, TileNetwork] = OrderedDict()
        self._thread = ThreadPoolExecutor(1, "engine")
        self._waiting: list[_Waiting] = []
        self._arrived = asyncio.Event()

    async def infer(self, file: str, spec: NetworkSpec, tiles: NDArray[np.uint8]) -> Logits:
        if sum(len(w.tiles) for w in self._waiting) + len(tiles) > self._settings.queued_images:
            raise BusyError("The server has too many queries waiting.", "Try again shortly.")
        waiting = _Waiting(file, spec, tiles, asyncio.get_running_loop().create_future())
        self._waiting.append(waiting)
        self._arrived.set()
        return await waiting.answer

    def unload(self, file: str) -> None:
        self._thread.submit(self._networks.pop, file, None)

    async def run(self) -> None:
        while await self._arrived.wait():
            self._arrived.clear()
            while self._waiting:
                await self._answer(self._take_batch())

    def _take_batch(self) -> list[_Waiting]:
        """The oldest query, and those for the same model that fit beside it."""
        batch = [self._waiting.pop(0)]
        room = self._batch_images - len(batch[0].tiles)
        for waiting in list(self._waiting):
            if waiting.file == batch[0].file and len(waiting.tiles) <= room:
                self._waiting.remove(waiting)
                batch.append(waiting)
                room -= len(waiting.tiles)
        return batch

    async def _answer(self, batch: list[_Waiting]) -> None:
        work = self._thread.submit(self._compute, batch)
        try:
            answers = await asyncio.wrap_future(work)
        except Exception as error:
            for waiting in batch:
                if not waiting.answer.done():
                    waiting.answer.set_exception(error)
        else:
            for waiting, logits in zip(batch, answers, strict=True):
                if not waiting.answer.done():
                    waiting.answer.set_result(logits)

    def _compute(self, batch: list[_Waiting]) -> list[Logits]:
        network = self._network(batch[0].file, batch[0].spec)
        tiles = np.concatenate([waiting.tiles for waiting in batch])
        pieces = np.split(tiles, range(self._batch_images, len(tiles), self._batch_images))
        logits = np.concatenate([network.logits(piece, self.hardware) for piece in pieces])
        return np.split(logits, np.cumsum([len(waiting.tiles) for waiting in batch[:-1]]))

    def _network(self, file: str, spec: NetworkSpec) -> TileNetwork:
        if file not in self._networks:
            if len(self._networks) >= self._settings.loaded_models:
                self._networks.popitem(last=False)
            try:
                network = load_network(self._storage, spec, file)
            except FileNotFoundError:
                raise BusyError("The model has just been replaced.", "Try again.") from None
            self._networks[file] = network.to(self.hardware.device).eval()
        self._networks.move_to_end(file)
        return self._networks[file]
