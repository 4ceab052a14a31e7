"""Choosing the fastest precision in which a model still gives its fp32 answers."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from veilvit_server.serving.familiarity import Familiarity
from veilvit_server.serving.int8 import quantise
from veilvit_server.serving.runner import Runner
from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.hardware import Hardware, processor
from veilvit_shared.nn.network import Weights, in_sets
from veilvit_shared.protocol.messages import NetworkSpec, ServedPrecision, Serving
from veilvit_shared.training.examples import Examples, class_by_class, pieces

LEAST_AGREEMENT, MOST_ACCURACY_LOST = 0.99, 0.005
_CALIBRATION_IMAGES = 12
# Fewer images can't show 99%, so training images make up the number.
_LEAST_IMAGES, _MOST_IMAGES = 100, 1000


def prepare(
    spec: NetworkSpec,
    weights: Weights,
    set_size: int | None,
    train: Examples,
    validation: Examples,
    hardware: Hardware,
    familiarity: Familiarity | None = None,
) -> tuple[Serving, Weights]:
    """How to serve on a processor, and on a GPU if this is one, with any int8 layers for that."""
    labels = validation.labels[:_MOST_IMAGES]
    calibrating, others = np.split(class_by_class(train.labels), [_CALIBRATION_IMAGES])
    extra = others[: max(_LEAST_IMAGES - len(labels), 0)]
    cpu = processor() if hardware.is_gpu else hardware
    sample = in_sets(train.tiles[calibrating], set_size)
    network = build_network(spec, weights)
    int8 = quantise(network, sample) if cpu.int8 else {}

    def answers(
        serving: Serving, on: Hardware, layers: Weights
    ) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """Each image's top class, and whether it is unfamiliar."""
        runner = Runner(spec, weights, layers, serving, on, familiarity)
        checked = ((validation, np.arange(len(labels))), (train, extra))
        found = [runner(each.tiles[n]) for each, images in checked for n in pieces(images, 16)]
        classes = np.concatenate([each["logits"].argmax(axis=1) for each in found])
        return classes, np.concatenate([each.get("unfamiliarity", [0]) for each in found]) > 1

    plain = Serving(set_size=set_size)
    wanted, unfamiliar = answers(plain, hardware, {})

    def agreement(serving: Serving, on: Hardware, layers: Weights) -> float | None:
        """On validation, if it passes."""
        (given, flagged), count = answers(serving, on, layers), len(labels)
        lost = np.mean(wanted[:count] == labels) - np.mean(given[:count] == labels)
        agreed = float(np.mean(given[:count] == wanted[:count]))
        passes = (
            min(agreed, np.mean(given == wanted), np.mean(flagged == unfamiliar)) >= LEAST_AGREEMENT
        )
        return agreed if passes and lost <= MOST_ACCURACY_LOST else None

    on_gpu = plain.model_copy(update={"gpu_precision": "bf16"})
    if hardware.is_gpu and hardware.bf16 and agreement(on_gpu, hardware, {}):
        plain = on_gpu
    for precision, layers in _short_cuts(cpu, int8, network.layer_names()):
        serving = plain.model_copy(update={"precision": precision})
        if agreed := agreement(serving, cpu, layers):
            return serving.model_copy(update={"agreement": agreed}), layers
    return plain, {}


def _short_cuts(
    cpu: Hardware, int8: Weights, layer_names: list[str]
) -> Iterator[tuple[ServedPrecision, Weights]]:
    """From the fastest on. Rounding the last quarter of the layers makes most of int8's error."""
    late = tuple(f"{name}." for name in layer_names[-len(layer_names) // 4 :])
    early = {name: tensor for name, tensor in int8.items() if not name.startswith(late)}
    for layers in (int8, early) if cpu.int8 else ():
        if cpu.bf16:
            yield "int8+bf16", layers
        yield "int8", layers
    if cpu.bf16:
        yield "bf16", {}
