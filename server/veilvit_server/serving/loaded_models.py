"""The models in memory. Past a budget, the one that was used longest ago goes."""

import logging
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, get_args

from safetensors.torch import load_file
from sqlalchemy import select

from veilvit_server.serving.compiled import Lane
from veilvit_server.serving.familiarity import Familiarity
from veilvit_server.serving.runner import Runner, uses_int8
from veilvit_server.store.database import Database
from veilvit_server.store.storage import Storage
from veilvit_server.store.tables import Version
from veilvit_shared.nn.architectures import weights_bytes
from veilvit_shared.nn.hardware import Hardware
from veilvit_shared.nn.network import Weights
from veilvit_shared.protocol.messages import NetworkSpec, Serving

_LOADS_AT_A_TIME = 8  # most of them wait for the storage, and must not hold up the others
_log = logging.getLogger("veilvit.server")


class Servable(NamedTuple):
    file: str
    int8_file: str | None
    familiarity_file: str | None
    spec: NetworkSpec
    serving: Serving


class _Loaded(NamedTuple):
    model: Servable
    runner: Runner
    size: int


def load_weights(storage: Storage, file: str) -> Weights:
    with storage.local(file) as path:
        return _copied(path)


def load_familiarity(storage: Storage, file: str | None) -> Familiarity | None:
    """A version from release 0.1.0 has none."""
    return Familiarity.from_tensors(load_weights(storage, file)) if file else None


def _copied(path: Path) -> Weights:
    """A mapped file would keep its disk space after it is deleted."""
    return {name: tensor.clone() for name, tensor in load_file(path).items()}


class LoadedModels:
    def __init__(self, storage: Storage, hardware: Hardware, budget: int) -> None:
        self._storage, self._hardware, self._budget = storage, hardware, budget
        self._loaded: OrderedDict[str, _Loaded] = OrderedDict()
        self._loading: dict[Servable, Future[Runner]] = {}
        self._loaders = ThreadPoolExecutor(_LOADS_AT_A_TIME)
        self._lock, self._compiling = threading.RLock(), threading.Lock()

    @property
    def size(self) -> int:
        """In bytes."""
        with self._lock:
            return sum(each.size for each in self._loaded.values())

    def get(self, model: Servable) -> Runner | Future[Runner]:
        """It never waits. While a version's faster form loads, its earlier one answers."""
        with self._lock:
            if loaded := self._loaded.get(model.file):
                self._loaded.move_to_end(model.file)
                asked = model.serving
                # A query may still name the plain form, having looked just before the change.
                if asked == loaded.model.serving or asked == Serving(set_size=asked.set_size):
                    return loaded.runner
            if model not in self._loading:
                self._loading[model] = self._loaders.submit(self._load, model)
            return loaded.runner if loaded else self._loading[model]

    def drop_removed(self, database: Database) -> None:
        with database.reading() as session:
            files = set(session.scalars(select(Version.file)))
        with self._lock:
            for file in self._loaded.keys() - files:
                del self._loaded[file]

    def _load(self, model: Servable) -> Runner:
        hardware, lanes = self._hardware, get_args(Lane)
        int8_file = model.int8_file if uses_int8(model.serving, hardware) else None
        # A processor holds the graph's own weights, and a packed copy for each kind of lane.
        copies = 1 if int8_file or hardware.is_gpu else 1 + len(lanes)
        size = copies * weights_bytes(model.spec)
        try:
            int8 = load_weights(self._storage, int8_file) if int8_file else {}
            familiarity = load_familiarity(self._storage, model.familiarity_file)
            with self._storage.local(model.file) as path, self._compiling:
                with self._lock:
                    while self._loaded and size + self.size > self._budget:
                        self._loaded.popitem(last=False)
                runner = Runner(
                    model.spec, _copied(path), int8, model.serving, hardware, familiarity, lanes
                )
                with self._lock:
                    self._loaded[model.file] = _Loaded(model, runner, size)
            return runner
        except Exception as error:  # no query hears of it while an earlier form answers
            _log.warning("Can't load a version: %s", error)
            raise
        finally:
            with self._lock:
                del self._loading[model]
