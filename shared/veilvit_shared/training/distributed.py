"""The processes that train one model together under torchrun. A lone process is a group of one."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

import torch
from torch import distributed

_TIMEOUT = timedelta(minutes=30)  # for a process that is still fetching a large data set


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    world_size: int = 1

    @classmethod
    def join(cls) -> Self:
        if "RANK" not in os.environ:
            return cls()
        backend = "gloo"
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            backend = "cpu:gloo,cuda:nccl"
        distributed.init_process_group(backend, timeout=_TIMEOUT)
        return cls(distributed.get_rank(), distributed.get_world_size())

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
