"""Replaying work on a GPU as a CUDA graph, since launching its kernels one by one takes longer."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class Graphed:
    """Calls `work` with tensors that it moves to the device. On a GPU, each set of shapes runs as
    it is once, and from then on as a graph.

    `work` must depend on nothing that changes but the values of tensors. The next call overwrites
    its result.
    """

    def __init__(self, work: Callable[..., Tensor], device: torch.device) -> None:
        self._work, self._device = work, device
        self._captured: dict[tuple[torch.Size, ...], _Captured | None] = {}
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def __call__(self, *inputs: Tensor) -> Tensor:
        shapes = tuple(each.shape for each in inputs)
        if self._pool is None or shapes not in self._captured:
            self._captured[shapes] = None
            return self._work(*(each.to(self._device) for each in inputs))
        captured = self._captured[shapes] = self._captured[shapes] or self._capture(inputs)
        for fixed, given in zip(captured.inputs, inputs, strict=True):
            fixed.copy_(given.pin_memory(), non_blocking=True)
        captured.graph.replay()
        return captured.output

    def _capture(self, inputs: tuple[Tensor, ...]) -> _Captured:
        graph, fixed = torch.cuda.CUDAGraph(), [each.to(self._device) for each in inputs]
        # Other threads may go on using the GPU meanwhile, as to load a model.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            return _Captured(graph, fixed, self._work(*fixed))
