"""Choosing the fastest precision in which a model still gives its fp32 answers."""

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
    int8 = quantise(build_network(spec, weights), sample) if cpu.int8 else {}

    def answers(serving: Serving, on: Hardware) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """Each image's top class, and whether it is unfamiliar."""
        runner = Runner(spec, weights, int8, serving, on, familiarity)
        checked = ((validation, np.arange(len(labels))), (train, extra))
        found = [runner(each.tiles[n]) for each, images in checked for n in pieces(images, 16)]
        classes = np.concatenate([each["logits"].argmax(axis=1) for each in found])
        return classes, np.concatenate([each.get("unfamiliarity", [0]) for each in found]) > 1

    plain = Serving(set_size=set_size)
    wanted, unfamiliar = answers(plain, hardware)

    def agreement(serving: Serving, on: Hardware) -> float | None:
        """On validation, if it passes."""
        (given, flagged), count = answers(serving, on), len(labels)
        lost = np.mean(wanted[:count] == labels) - np.mean(given[:count] == labels)
        agreed = float(np.mean(given[:count] == wanted[:count]))
        passes = (
            min(agreed, np.mean(given == wanted), np.mean(flagged == unfamiliar)) >= LEAST_AGREEMENT
        )
        return agreed if passes and lost <= MOST_ACCURACY_LOST else None

    on_gpu = plain.model_copy(update={"gpu_precision": "bf16"})
    if hardware.is_gpu and hardware.bf16 and agreement(on_gpu, hardware):
        plain = on_gpu
    for precision in _short_cuts(cpu):
        serving = plain.model_copy(update={"precision": precision})
        if agreed := agreement(serving, cpu):
            layers = int8 if "int8" in precision else {}
            return serving.model_copy(update={"agreement": agreed}), layers
    return plain, {}


def _short_cuts(cpu: Hardware) -> list[ServedPrecision]:
    """From the fastest on."""
    usable: dict[ServedPrecision, bool] = {
        "int8+bf16": cpu.int8 and cpu.bf16,
        "int8": cpu.int8,
        "bf16": cpu.bf16,
    }
    return [precision for precision, works in usable.items() if works]
