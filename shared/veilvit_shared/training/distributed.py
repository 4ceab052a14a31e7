"""The processes that train one model together under torchrun. Alone, a process is the team."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

import torch
from torch import distributed

_PATIENCE = timedelta(minutes=30)  # for a member that is still fetching a large data set


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls) -> Self:
        if "RANK" not in os.environ:
            return cls()
        backend = "gloo"
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            backend = "cpu:gloo,cuda:nccl"
        distributed.init_process_group(backend, timeout=_PATIENCE)
        return cls(distributed.get_rank(), distributed.get_world_size())

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def total(self, *numbers: float) -> list[float]:
        """Each number, summed over the members."""
        sums = torch.tensor(numbers, dtype=torch.float64)
        if self.size > 1:
            distributed.all_reduce(sums)
        return sums.tolist()

    def announce(self, text: str) -> str:
        """The leader's text. It travels as a tensor, since torch would pickle an object."""
        if self.size == 1:
            return text
        content = text.encode()
        [length] = self.total(len(content) if self.leads else 0)
        if not length:
            return ""
        buffer = bytearray(content if self.leads else int(length))
        distributed.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0)
        return buffer.decode()
