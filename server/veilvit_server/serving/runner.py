"""A version in memory, ready to answer: through OpenVINO on a processor, or torch on a GPU."""

import dataclasses
from collections.abc import Callable, Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from veilvit_server.serving.compiled import Compiled, Lane
from veilvit_server.serving.familiarity import Familiarity
from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.cuda_graphs import Graphed
from veilvit_shared.nn.hardware import Hardware
from veilvit_shared.nn.network import Features, Weights, in_sets, scale
from veilvit_shared.protocol.inference import Outputs
from veilvit_shared.protocol.messages import NetworkSpec, Serving

_Body = Callable[[NDArray[np.uint8], Lane], Features]


class Runner:
    """What this machine lacks of the version's precision, it does in fp32."""

    def __init__(
        self,
        spec: NetworkSpec,
        weights: Weights,
        int8: Weights,
        serving: Serving,
        hardware: Hardware,
        familiarity: Familiarity | None = None,
        lanes: Iterable[Lane] = ("lone",),
    ) -> None:
        self._familiarity = familiarity
        self._head = [weights[f"head.{name}"].numpy() for name in ("weight", "bias")]
        precision = serving.gpu_precision if hardware.is_gpu else serving.precision
        bf16 = hardware.bf16 and "bf16" in precision
        if hardware.is_gpu:
            hardware = dataclasses.replace(hardware, bf16=bf16)
            self._body = _on_a_gpu(spec, weights, serving.set_size, hardware)
        else:
            int8 = int8 if uses_int8(serving, hardware) else {}
            self._body = Compiled(spec, weights, int8, serving.set_size, bf16, lanes)

    def __call__(self, tiles: NDArray[np.uint8], lane: Lane = "lone") -> Outputs:
        weight, bias = self._head
        features = self._body(tiles, lane)
        outputs = {"logits": features @ weight.T + bias}
        if self._familiarity:
            outputs["unfamiliarity"] = self._familiarity.distances(features)
        return outputs


def uses_int8(serving: Serving, hardware: Hardware) -> bool:
    return hardware.int8 and "int8" in serving.precision


def _on_a_gpu(
    spec: NetworkSpec, weights: Weights, set_size: int | None, hardware: Hardware
) -> _Body:
    network = build_network(spec, weights).requires_grad_(False).to(hardware.device)

    def features(sets: torch.Tensor) -> torch.Tensor:
        with hardware.autocast():
            return network.features(scale(sets)).float()

    graphed = Graphed(features, hardware.device)

    def body(tiles: NDArray[np.uint8], _lane: Lane) -> Features:
        """A batch is filled up to a power of two, so that a few graphs serve for all."""
        size = 1 << (len(tiles) - 1).bit_length()
        sets = in_sets(np.resize(tiles, (size, *tiles.shape[1:])), set_size)
        found = graphed(torch.from_numpy(sets)).unflatten(0, (size, -1)).mean(dim=1)
        return found[: len(tiles)].cpu().numpy()

    return body
