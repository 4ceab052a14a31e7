"""Choosing the fastest way to run a model that still gives its fp32 answers."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from veilvit_server.glance import can_be_judged, fit_glance, leads, places_to_see
from veilvit_shared.closed_form import calibrating_scale
from veilvit_shared.examples import Examples, pieces
from veilvit_shared.hardware import Hardware
from veilvit_shared.int8 import with_int8
from veilvit_shared.messages import ServedPrecision, Serving
from veilvit_shared.network import Logits, TileNetwork, Weights
from veilvit_shared.quantising import quantise

LEAST_AGREEMENT, MOST_ACCURACY_LOST = 0.99, 0.005
# Fewer images can't show 99%, so training images make up the number.
_LEAST_IMAGES, _MOST_IMAGES = 100, 2000
_MOST_CONFIDENCE_MOVED = 0.02  # by a glance, on average
_MOST_WORK_LEFT = 0.85  # by a glance, which must be worth the longer wait of unclear cases


class Runner:
    """A network as it is served. Where this machine lacks a precision, it does without."""

    def __init__(
        self, network: TileNetwork, int8: Weights, serving: Serving, hardware: Hardware
    ) -> None:
        usable = "int8" in serving.precision and hardware.int8
        self._network = with_int8(network, int8 if usable else {}).to(hardware.device)
        self._glance = None if hardware.exact else serving.glance
        bf16 = "bf16" in serving.precision and hardware.bf16
        self._hardware = dataclasses.replace(hardware, bf16=bf16)

    def __call__(self, tiles: NDArray[np.uint8]) -> Logits:
        if self._glance is None:
            return self._network.logits(tiles, self._hardware)
        logits = self.glance_at(tiles, self._glance.tiles)
        if (unclear := leads(logits) <= self._glance.least_lead).any():
            logits[unclear] = self._network.logits(tiles[unclear], self._hardware)
        return logits

    def glance_at(self, tiles: NDArray[np.uint8], count: int) -> Logits:
        return self._network.logits(tiles, self._hardware, places_to_see(tiles, count))


def calibrate_and_choose(
    network: TileNetwork, train: Examples, validation: Examples, hardware: Hardware, share: float
) -> tuple[Serving, Weights]:
    """Scale the head so that confidence fits the validation set, then choose how to serve.

    Training saw this `share` of the tiles at a time. It also returns the int8 layers, if any.
    """
    labels, precisions = validation.labels[:_MOST_IMAGES], _fast_precisions(hardware)
    count = len(labels)
    extra = np.clip(_LEAST_IMAGES - count, 0, len(train.labels)) if precisions else 0

    def scores(run: Callable[[NDArray[np.uint8]], Logits]) -> Logits:
        return np.concatenate(
            [
                run(examples.tiles[piece])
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

    exact = scores(Runner(network, {}, Serving(), hardware))
    factor = calibrating_scale(torch.tensor(exact[:count]), torch.tensor(labels))
    for parameter in network.head.parameters():
        parameter.data *= factor
    exact, wanted = factor * exact, exact.argmax(axis=1)
    int8 = quantise(network, train) if hardware.int8 else {}
    for precision in (*precisions, "fp32"):
        runner = Runner(network, int8, Serving(precision=precision), hardware)
        if stays_right(served := exact if precision == "fp32" else scores(runner)):
            break
    serving = Serving(precision=precision, agreement=agreement(served))
    tiles = network.tiles_kept(share)
    if share < _MOST_WORK_LEFT and not hardware.exact and can_be_judged(labels, network.spec):
        glanced = scores(partial(runner.glance_at, count=tiles))
        glance = fit_glance(tiles, glanced, wanted)
        served = np.where(leads(glanced)[:, None] > glance.least_lead, glanced, served)
        worthwhile = tiles / network.spec.tiles + 1 - glance.answered <= _MOST_WORK_LEFT
        if worthwhile and stays_right(served) and _moved(exact, served) <= _MOST_CONFIDENCE_MOVED:
            serving = Serving(precision=precision, glance=glance, agreement=agreement(served))
    return serving, int8 if "int8" in precision else {}


def _moved(exact: Logits, served: Logits) -> float:
    """How much confidence goes to other classes, on average."""
    before, after = torch.tensor(np.stack([exact, served])).softmax(dim=2)
    return float((before - after).abs().sum(dim=1).mean() / 2)


def _fast_precisions(hardware: Hardware) -> list[ServedPrecision]:
    """From the fastest on."""
    usable: dict[ServedPrecision, bool] = {
        "int8+bf16": hardware.int8 and hardware.bf16,
        "bf16": hardware.bf16,
        "int8": hardware.int8,
    }
    return [precision for precision in usable if usable[precision]]
