"""Choosing the fastest way to run a model that still gives its fp32 answers."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy

from veilvit_server.serving.runner import Pass, leads
from veilvit_shared.nn.hardware import Hardware
from veilvit_shared.nn.network import Logits, TileNetwork, Weights
from veilvit_shared.protocol.messages import Glance, NetworkSpec, ServedPrecision, Serving
from veilvit_shared.training.closed_form import calibrating_scale
from veilvit_shared.training.examples import Examples, pieces

LEAST_AGREEMENT, MOST_ACCURACY_LOST = 0.99, 0.005
# Fewer images can't show 99%, so training images make up the number.
_LEAST_IMAGES, _MOST_IMAGES = 100, 2000
# Fewer validation images can't show how a glance does on a rare class.
_LEAST_A_CLASS = 10
_LEAST_ODDS = 50  # that all the tiles would give the same class
_MOST_CONFIDENCE_MOVED = 0.02  # by a glance, on average
_MOST_WORK_LEFT = 0.9  # by a glance, which must be worth the longer wait of unclear cases
_COST_OF_NEXT_PRECISION = 1.5  # beside the fastest


def calibrate_and_choose(
    network: TileNetwork,
    int8: Weights,
    train: Examples,
    validation: Examples,
    hardware: Hardware,
    share: float,
    set_size: int | None = None,
) -> Serving:
    """Scale the head so that confidence fits the validation set, then choose how to serve.

    Training saw this `share` of the tiles at a time. Answers come from sets of `set_size` tiles,
    unless all the tiles at once do better.
    """
    labels, precisions = validation.labels[:_MOST_IMAGES], _precisions(hardware)
    count, fastest, all_tiles = len(labels), precisions[0], network.spec.tiles
    extra = np.clip(_LEAST_IMAGES - count, 0, len(train.labels)) if fastest != "fp32" else 0

    def run(precision: ServedPrecision, set_size: int | None, seen: int | None = None) -> Logits:
        one_pass = Pass(network, int8, precision, hardware)
        return np.concatenate(
            [
                one_pass(examples.tiles[piece], seen, set_size)
                for examples, images in ((validation, count), (train, extra))
                for piece in pieces(np.arange(images), hardware.query_batch)
            ]
        )

    sizes = dict.fromkeys([set_size, None])
    fits = {size: _calibrated(run("fp32", size), labels) for size in sizes}
    set_size = min(fits, key=lambda size: fits[size].loss)
    exact, factor, _ = fits[set_size]
    for parameter in network.head.parameters():
        parameter.data *= factor
    wanted = exact.argmax(axis=1)

    @functools.cache
    def whole(precision: ServedPrecision) -> Logits:
        return exact if precision == "fp32" else run(precision, set_size)

    def agreement(logits: Logits) -> float:
        return float(np.mean(logits[:count].argmax(axis=1) == wanted[:count]))

    def stays_right(logits: Logits) -> bool:
        given = logits.argmax(axis=1)
        lost = np.mean(wanted[:count] == labels) - np.mean(given[:count] == labels)
        agreed = min(agreement(logits), np.mean(given == wanted))
        return bool(agreed >= LEAST_AGREEMENT and lost <= MOST_ACCURACY_LOST)

    precision = next(each for each in precisions if stays_right(whole(each)))

    def candidates() -> Iterator[tuple[int, Logits, float]]:
        """A glance's tiles, logits and least lead, from the last to be taken to the first."""
        if precision != fastest:
            yield all_tiles, whole(fastest), lead_for_rounding(whole(fastest), exact)
        if share < _MOST_WORK_LEFT and not hardware.exact and can_be_judged(labels, network.spec):
            glanced = run(fastest, None, tiles := network.tiles_kept(share))
            yield tiles, glanced, lead_for_some_tiles(glanced, wanted)

    glances: list[Glance] = []
    served = whole(precision)
    work = np.full(len(exact), 1 if precision == fastest else _COST_OF_NEXT_PRECISION)
    for tiles, glanced, least_lead in candidates():
        clear = leads(glanced) > least_lead
        answers = np.where(clear[:, None], glanced, served)
        work_left = tiles / all_tiles + ~clear * work
        steady = _confidence_moved(exact, answers) <= _MOST_CONFIDENCE_MOVED
        if work_left.sum() <= _MOST_WORK_LEFT * work.sum() and steady and stays_right(answers):
            glance = Glance(
                tiles=tiles, precision=fastest, least_lead=least_lead, answered=clear.mean()
            )
            glances, served, work = [glance, *glances], answers, work_left
    return Serving(
        precision=precision, glances=glances, agreement=agreement(served), set_size=set_size
    )


class _Calibrated(NamedTuple):
    logits: Logits
    factor: float
    loss: float  # it tells two ways of answering apart on fewer images than accuracy does


def _calibrated(logits: Logits, labels: NDArray[np.int64]) -> _Calibrated:
    """The labels are those of the first images."""
    scores, wanted = torch.tensor(logits[: len(labels)]), torch.tensor(labels)
    factor = calibrating_scale(scores, wanted)
    return _Calibrated(logits * factor, factor, float(cross_entropy(scores * factor, wanted)))


def can_be_judged(labels: NDArray[np.int64], spec: NetworkSpec) -> bool:
    rarest = np.bincount(labels, minlength=spec.classes).min()
    return len(labels) >= _LEAST_IMAGES and rarest >= _LEAST_A_CLASS


def lead_for_some_tiles(glanced: Logits, wanted: NDArray[np.intp]) -> float:
    """One that gives long odds, and that no glance passed which missed the `wanted` class.

    The misses alone would be too few to go by.
    """
    scale = calibrating_scale(torch.tensor(glanced), torch.tensor(wanted))
    missed = leads(glanced)[glanced.argmax(axis=1) != wanted]
    return float(missed.max(initial=math.log(_LEAST_ODDS) / scale))


def lead_for_rounding(rounded: Logits, exact: Logits) -> float:
    """The most that rounding moved one class against another."""
    return float(np.ptp(rounded - exact, axis=1).max())


def _confidence_moved(exact: Logits, served: Logits) -> float:
    before, after = torch.tensor(np.stack([exact, served])).softmax(dim=2)
    return float((before - after).abs().sum(dim=1).mean() / 2)


def _precisions(hardware: Hardware) -> list[ServedPrecision]:
    """From the fastest on."""
    if hardware.bf16:
        return ["int8+bf16", "bf16", "fp32"] if hardware.int8 else ["bf16", "fp32"]
    return ["int8", "fp32"] if hardware.int8 else ["fp32"]
