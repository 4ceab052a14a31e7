"""The processes that train one model together under torchrun. A lone process is a group of one."""

import os
import secrets
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

import torch
from torch import distributed

from veilvit_shared.nn.hardware import choose_hardware

_TIMEOUT = timedelta(minutes=30)  # for a process that is still fetching a large data set


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    world_size: int = 1

    @classmethod
    def join(cls) -> Self:
        if "RANK" not in os.environ:
            return cls()
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        backend = "cpu:gloo,cuda:nccl" if choose_hardware().is_gpu else "gloo"
        store, rank, size = next(distributed.rendezvous("env://", timeout=_TIMEOUT))
        store = distributed.PrefixStore(_agree_on_a_prefix(store, rank, size), store)
        distributed.init_process_group(backend, None, _TIMEOUT, size, rank, store)
        return cls(rank, size)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce(self, *numbers: float) -> list[float]:
        """Each number, summed over the processes."""
        sums = torch.tensor(numbers, dtype=torch.float64)
        if self.world_size > 1:
            distributed.all_reduce(sums)
        return sums.tolist()

    def broadcast(self, text: str) -> str:
        """The main process's text. It travels as a tensor, since torch would pickle an object."""
        content = text.encode()
        [length] = self.all_reduce(len(content) if self.is_main else 0)
        buffer = bytearray(content if self.is_main else int(length))
        if length and self.world_size > 1:
            distributed.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0)
        return buffer.decode()


def _agree_on_a_prefix(store: distributed.Store, rank: int, size: int) -> str:
    """torchrun's store outlives a restart, and its old keys would point to dead processes.

    So each process asks under a random name of its own, and the main one answers with its own.
    """
    own = secrets.token_hex(16)
    if rank:
        store.set(f"asking/{rank}", own)
        prefix = store.get(f"answer/{own}").decode()
        store.set(f"{prefix}/here/{rank}", "yes")
        return prefix
    while absent := [other for other in range(1, size) if not store.check([f"{own}/here/{other}"])]:
        for other in absent:
            store.set(f"answer/{store.get(f'asking/{other}').decode()}", own)
        time.sleep(0.1)
    return own
