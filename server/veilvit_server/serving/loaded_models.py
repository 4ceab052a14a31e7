"""The models in memory. Past a budget, the one that was used longest ago goes."""

import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from safetensors.torch import load_file
from sqlalchemy import select

from veilvit_server.serving.runner import Runner
from veilvit_server.store.database import Database
from veilvit_server.store.storage import Storage
from veilvit_server.store.tables import Version
from veilvit_shared.nn.architectures import build_network, weights_bytes
from veilvit_shared.nn.hardware import Hardware
from veilvit_shared.nn.network import Weights
from veilvit_shared.protocol.messages import NetworkSpec, Serving


class Servable(NamedTuple):
    file: str
    int8_file: str | None
    spec: NetworkSpec
    serving: Serving


def load_weights(storage: Storage, file: str) -> Weights:
    with storage.local(file) as path:
        # A copy, since a mapped file would keep its disk space after it is deleted.
        return {name: tensor.clone() for name, tensor in load_file(path).items()}


class LoadedModels:
    def __init__(self, storage: Storage, hardware: Hardware, budget: int) -> None:
        self._storage, self._hardware, self._budget = storage, hardware, budget
        self._loaded: OrderedDict[str, tuple[Runner, int]] = OrderedDict()
        self._lock, self._loading = threading.RLock(), threading.Lock()

    @property
    def size(self) -> int:
        """In bytes. A model counts at least at its fp32 size, which it needs while it loads."""
        with self._lock:
            return sum(size for _, size in self._loaded.values())

    def peek(self, model: Servable) -> Runner | None:
        with self._lock:
            if model.file not in self._loaded:
                return None
            self._loaded.move_to_end(model.file)
            return self._loaded[model.file][0]

    def get(self, model: Servable) -> Runner:
        if runner := self.peek(model):
            return runner
        with self._loading, ThreadPoolExecutor(1) as loader:
            # Its OpenMP threads end with it. Left idle, they would slow the engine's.
            return self.peek(model) or loader.submit(self._load, model).result()

    def drop_removed(self, database: Database) -> None:
        with database.reading() as session:
            files = set(session.scalars(select(Version.file)))
        with self._lock:
            for file in self._loaded.keys() - files:
                del self._loaded[file]

    def _load(self, model: Servable) -> Runner:
        size = weights_bytes(model.spec)
        if model.serving.precision == "fp32" != model.serving.fastest:
            size += size // 2  # at most, for the glances' own weights
        with self._lock:
            while self._loaded and size + self.size > self._budget:
                self._loaded.popitem(last=False)
        network = build_network(model.spec, load_weights(self._storage, model.file))
        usable = self._hardware.int8 and model.int8_file
        int8 = load_weights(self._storage, usable) if usable else {}
        runner = Runner(network, int8, model.serving, self._hardware)
        with self._lock:
            self._loaded[model.file] = runner, size
        return runner
