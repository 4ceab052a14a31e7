"""Choosing the fastest way to run a model that still gives its fp32 answers."""

import numpy as np
import torch

from veilvit_server.glance import can_be_judged, fit_glance, leads
from veilvit_server.runner import Pass
from veilvit_shared.closed_form import calibrating_scale
from veilvit_shared.examples import Examples, pieces
from veilvit_shared.hardware import Hardware
from veilvit_shared.messages import ServedPrecision, Serving
from veilvit_shared.network import Logits, TileNetwork, Weights

LEAST_AGREEMENT, MOST_ACCURACY_LOST = 0.99, 0.005
# Fewer images can't show 99%, so training images make up the number.
_LEAST_IMAGES, _MOST_IMAGES = 100, 2000
_MOST_CONFIDENCE_MOVED = 0.02  # by a glance, on average
_MOST_WORK_LEFT = 0.85  # by a glance, which must be worth the longer wait of unclear cases


def calibrate_and_choose(
    network: TileNetwork,
    int8: Weights,
    train: Examples,
    validation: Examples,
    hardware: Hardware,
    share: float,
) -> Serving:
    """Scale the head so that confidence fits the validation set, then choose how to serve.

    Training saw this `share` of the tiles at a time.
    """
    labels, precisions = validation.labels[:_MOST_IMAGES], _precisions(hardware)
    count = len(labels)
    extra = np.clip(_LEAST_IMAGES - count, 0, len(train.labels)) if precisions != ["fp32"] else 0

    def scores(precision: ServedPrecision, seen: int | None = None) -> Logits:
        run = Pass(network, int8, precision, hardware)
        return np.concatenate(
            [
                run(examples.tiles[piece], seen)
                for examples, images in ((validation, count), (train, extra))
                for piece in pieces(np.arange(images), hardware.query_batch)
            ]
        )

    def agreement(logits: Logits) -> float:
        return float(np.mean(logits[:count].argmax(axis=1) == wanted[:count]))

    def stays_right(logits: Logits) -> bool:
        given = logits.argmax(axis=1)
        lost = np.mean(wanted[:count] == labels) - np.mean(given[:count] == labels)
        agreed = min(agreement(logits), np.mean(given == wanted))
        return bool(agreed >= LEAST_AGREEMENT and lost <= MOST_ACCURACY_LOST)

    exact = scores("fp32")
    factor = calibrating_scale(torch.tensor(exact[:count]), torch.tensor(labels))
    for parameter in network.head.parameters():
        parameter.data *= factor
    exact, wanted = factor * exact, exact.argmax(axis=1)
    for precision in precisions:
        if stays_right(served := exact if precision == "fp32" else scores(precision)):
            break
    serving = Serving(precision=precision, agreement=agreement(served))
    tiles = network.tiles_kept(share)
    if share < _MOST_WORK_LEFT and not hardware.exact and can_be_judged(labels, network.spec):
        # Rounding only turns near ties, which a glance never answers.
        glanced = scores(precisions[0], tiles)
        glance = fit_glance(tiles, precisions[0], glanced, wanted)
        served = np.where(leads(glanced)[:, None] > glance.least_lead, glanced, served)
        worthwhile = tiles / network.spec.tiles + 1 - glance.answered <= _MOST_WORK_LEFT
        if worthwhile and stays_right(served) and _moved(exact, served) <= _MOST_CONFIDENCE_MOVED:
            serving = Serving(precision=precision, glance=glance, agreement=agreement(served))
    return serving


def _moved(exact: Logits, served: Logits) -> float:
    """How much confidence goes to other classes, on average."""
    before, after = torch.tensor(np.stack([exact, served])).softmax(dim=2)
    return float((before - after).abs().sum(dim=1).mean() / 2)


def _precisions(hardware: Hardware) -> list[ServedPrecision]:
    """From the fastest on."""
    usable: dict[ServedPrecision, bool] = {
        "int8+bf16": hardware.int8 and hardware.bf16,
        "bf16": hardware.bf16,
        "int8": hardware.int8,
        "fp32": True,
    }
    return [precision for precision in usable if usable[precision]]
