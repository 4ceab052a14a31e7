"""Choosing the device, and the precision that is fast on it."""

import functools
import logging
import timeit
from dataclasses import dataclass
from typing import Literal

import torch

Precision = Literal["auto", "fp32", "bf16"]
_log = logging.getLogger("veilvit.hardware")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bf16: bool
    int8: bool = False  # whether answers may use it

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def batch(self) -> int:
        """How many images to classify at a time. More would fall out of a processor's cache."""
        return 64 if self.is_gpu else 4

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def __str__(self) -> str:
        return f"{self.device.type} {'bf16' if self.bf16 else 'fp32'}{' and int8' * self.int8}"


@functools.cache
def choose_hardware(precision: Precision = "auto") -> Hardware:
    on_gpu = torch.cuda.is_available()
    if on_gpu and (problem := gpu_problem()):
        _log.warning("The processor is used, because this torch can't run on the GPU: %s.", problem)
        on_gpu = False
    device = torch.device("cuda" if on_gpu else "cpu")
    if precision != "auto":
        return Hardware(device, precision == "bf16")
    if on_gpu:
        return Hardware(device, torch.cuda.is_bf16_supported(including_emulation=False))
    return processor()


def gpu_problem() -> str | None:
    """torch also offers a GPU that it has no kernels for, so one operation is tried."""
    try:
        torch.ones(2, device="cuda").sum().item()
    except (RuntimeError, AssertionError) as error:
        return str(error).partition("\n")[0]
    return None


@functools.cache
def processor() -> Hardware:
    # bf16 is several times faster than fp32 on some processors and far slower on others.
    bf16 = 1.3 * _matmul_seconds(torch.bfloat16) < _matmul_seconds(torch.float32)
    int8 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return Hardware(torch.device("cpu"), bf16, int8)


def _matmul_seconds(dtype: torch.dtype) -> float:
    # One thread: on a busy machine, waiting for the others would swamp the difference.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        square = torch.ones(320, 320, dtype=dtype)
        return min(timeit.repeat(lambda: square @ square.T, number=1, repeat=6))
    finally:
        torch.set_num_threads(threads)
