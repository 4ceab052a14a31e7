"""A network on a processor: an OpenVINO graph that is traced from the one torch network."""

import functools
import threading
import warnings
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import openvino
import torch
from numpy.typing import NDArray
from openvino import opset13 as ops
from openvino.utils import replace_node
from torch import Tensor

from veilvit_server.serving.int8 import TOP_LEVEL, Int8Layer, layers_in
from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.network import Features, Weights, in_sets, scale
from veilvit_shared.protocol.messages import NetworkSpec

# A trace holds for one shape, which is all that it is given.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning)
warnings.filterwarnings("ignore", "`torch.jit.trace")
_CORE = openvino.Core()

# Every core for one caller; a core each for as many callers; or one thread beyond those.
Lane = Literal["lone", "shared", "spare"]


class Compiled:
    """It runs one image at a time, so no answer depends on another query."""

    def __init__(
        self,
        spec: NetworkSpec,
        weights: Weights,
        int8: Weights,
        set_size: int | None,
        bf16: bool,
        lanes: Iterable[Lane],
    ) -> None:
        shape = in_sets(np.zeros((1, spec.tiles, spec.values), np.uint8), set_size).shape
        graph = _filled(_traced(spec.with_classes(2), shape).clone(), weights, int8)
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32",
            "ENABLE_CPU_PINNING": False,  # a trainer and the clients may share the cores
        }
        cores, self._forms = torch.get_num_threads(), {}
        # A compiled model runs no more streams than there are cores, so the spare needs its own.
        shares = {"lone": (1, cores), "shared": (cores, cores), "spare": (1, 1)}
        for lane in lanes:
            streams, threads = shares[lane]
            own = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": threads}
            self._forms[lane] = _CORE.compile_model(graph, "CPU", settings | own)
        self._set_size, self._of_thread = set_size, threading.local()

    def __call__(self, tiles: NDArray[np.uint8], lane: Lane) -> Features:
        if lane not in (requests := vars(self._of_thread)):
            requests[lane] = self._forms[lane].create_infer_request()
        images = (in_sets(image[None], self._set_size) for image in tiles)
        return np.stack([requests[lane].infer(sets)[0] for sets in images])


@functools.lru_cache(maxsize=32)
def _traced(spec: NetworkSpec, shape: tuple[int, ...]) -> Any:
    """From one image's sets of tiles, and then each weight, to the features that the head reads."""
    network = build_network(spec)
    network.take({name: torch.zeros(like.shape) for name, like in network.state_dict().items()})
    del network.head
    inputs = {"sets": torch.zeros(shape, dtype=torch.uint8), **network.state_dict()}

    def features(sets: Tensor, *weights: Tensor) -> Tensor:
        """With the weights as arguments, one trace serves every model of its kind."""
        for name, weight in zip(list(inputs)[1:], weights, strict=True):
            path, _, attribute = name.rpartition(".")
            delattr(module := network.get_submodule(path), attribute)
            setattr(module, attribute, weight)
        return network.features(scale(sets.float())).mean(dim=0)

    example, shapes = tuple(inputs.values()), [each.shape for each in inputs.values()]
    traced = torch.jit.trace(features, example, check_trace=False)
    graph = openvino.convert_model(traced, input=shapes, example_input=example)
    for name, parameter in zip(inputs, graph.get_parameters(), strict=True):
        parameter.friendly_name = name
    return graph.clone()  # which holds on to nothing of torch's


def _filled(graph: Any, weights: Weights, int8: Weights) -> Any:
    sets, *others = graph.get_parameters()
    parameters = {each.friendly_name: each for each in others}
    for name, layer in layers_in(int8).items():
        product = _reader_of(parameters[f"{name}.weight"])
        with_bias = _reader_of(product)
        replace_node(with_bias, _int8_linear(product.input_value(0).get_node(), layer))
    for name, parameter in parameters.items():
        replace_node(parameter, _constant(weights[name]))
    return openvino.Model(graph.get_results(), [sets])


def _int8_linear(tokens: Any, layer: Int8Layer) -> Any:
    """As a 1 × 1 convolution: with AVX2, OpenVINO's int8 matrix product is no faster than fp32."""
    whole, steps, bias, gains, shifts, zero, per_token = layer
    (units, width), low, high = whole.shape, -zero, TOP_LEVEL - zero
    offsets, shape = low * whole.sum(dim=1) * steps, [*tokens.shape][:-1]
    if per_token:
        tokens = tokens * _constant(gains) + _constant(shifts)
        stretch = ops.maximum(
            ops.reduce_max(tokens, -1, keep_dims=True) * _constant(1 / high),
            ops.reduce_min(tokens, -1, keep_dims=True) * _constant(1 / low),
        )
        stretch = ops.maximum(stretch, _constant(1e-6))
        tokens = tokens / stretch
    else:
        low, high, offsets = (low - shifts) / gains, (high - shifts) / gains, offsets + bias
    ranges = _constant(low), _constant(high), _constant(0), _constant(TOP_LEVEL)
    levels = ops.fake_quantize(tokens, *ranges, TOP_LEVEL + 1)
    picture = ops.transpose(ops.reshape(levels, [1, 1, -1, width], False), [0, 3, 1, 2])
    filters = ops.convert(ops.constant(whole[..., None, None].numpy()), "f32")
    filters = filters * _constant(steps.view(-1, 1, 1, 1))
    sums = ops.convolution(picture, filters, [1, 1], [0, 0], [0, 0], [1, 1])
    sums = ops.transpose(sums + _constant(offsets.view(1, -1, 1, 1)), [0, 2, 3, 1])
    rows = ops.reshape(sums, [*shape, units], False)
    return rows * stretch + _constant(bias) if per_token else rows


def _reader_of(node: Any) -> Any:
    [reader] = node.output(0).get_target_inputs()
    return reader.get_node()


def _constant(values: Tensor | float) -> Any:
    return ops.constant(np.asarray(values, np.float32))
