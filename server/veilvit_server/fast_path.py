"""Choosing the fastest way to run a model that still gives its fp32 answers."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from veilvit_shared.closed_form import calibrating_scale
from veilvit_shared.examples import Examples, pieces
from veilvit_shared.hardware import Hardware
from veilvit_shared.int8 import with_int8
from veilvit_shared.messages import NetworkSpec, Serving
from veilvit_shared.network import Logits, TileNetwork, Weights
from veilvit_shared.quantising import quantise

LEAST_AGREEMENT, MOST_ACCURACY_LOST = 0.99, 0.005
# Fewer images can't show 99%, so training images make up the number, and nothing is thinned.
_LEAST_IMAGES, _MOST_IMAGES = 100, 2000
# From the fastest on: at which share of the depth, what share of the tiles goes on.
_THINNINGS = (
    {1 / 12: 0.75, 3 / 12: 0.56, 6 / 12: 0.41, 9 / 12: 0.26},
    {3 / 12: 0.75, 6 / 12: 0.55, 9 / 12: 0.35},
)
# A few hundred images can agree by luck, so thinning must also leave the confidences much alone.
_MOST_CONFIDENCE_MOVED = 0.02


class Runner:
    """A network as it is served. Where this machine lacks the precision, it takes fp32."""

    def __init__(
        self, network: TileNetwork, int8: Weights, serving: Serving, hardware: Hardware
    ) -> None:
        usable = serving.precision == "int8" and hardware.int8
        self.network = with_int8(network, int8 if usable else {}).to(hardware.device)
        self.network.thinning = {} if hardware.exact else serving.thinning
        bf16 = serving.precision == "bf16" and hardware.bf16
        self._hardware = dataclasses.replace(hardware, bf16=bf16)

    def __call__(self, tiles: NDArray[np.uint8]) -> Logits:
        return self.network.logits(tiles, self._hardware)


def calibrate_and_choose(
    network: TileNetwork, train: Examples, validation: Examples, hardware: Hardware
) -> tuple[Serving, Weights]:
    """Scale the head so that confidence fits the validation set, then choose how to serve.

    It also returns the int8 layers, where the choice needs them.
    """
    labels = validation.labels[:_MOST_IMAGES]
    count, extra = len(labels), np.clip(_LEAST_IMAGES - len(labels), 0, len(train.labels))

    def scores(runner: Runner, with_extra: bool = True) -> Iterator[Logits]:
        for examples, images in ((validation, count), (train, extra * with_extra)):
            for piece in pieces(np.arange(images), hardware.query_batch):
                yield runner(examples.tiles[piece])

    candidates = list(_candidates(network.spec, hardware, thin=count >= _LEAST_IMAGES))
    exact = np.concatenate(list(scores(Runner(network, {}, Serving(), hardware), bool(candidates))))
    factor = calibrating_scale(torch.tensor(exact[:count]), torch.tensor(labels))
    for parameter in network.head.parameters():
        parameter.data *= factor
    int8 = quantise(network, train) if hardware.int8 else {}
    for serving in candidates:
        fast = _while_they_agree(scores(Runner(network, int8, serving, hardware)), exact)
        if fast is None:
            continue
        whole, found = torch.tensor(factor * exact[:count]), torch.tensor(fast[:count])
        wanted, given = whole.argmax(dim=1).numpy(), found.argmax(dim=1).numpy()
        agreement = float(np.mean(given == wanted))
        lost = np.mean(wanted == labels) - np.mean(given == labels)
        moved = (whole.softmax(dim=1) - found.softmax(dim=1)).abs().sum(dim=1).mean() / 2
        steady = not serving.thinning or moved <= _MOST_CONFIDENCE_MOVED
        if agreement >= LEAST_AGREEMENT and lost <= MOST_ACCURACY_LOST and steady:
            chosen = serving.model_copy(update={"agreement": agreement})
            return chosen, int8 if chosen.precision == "int8" else {}
    return Serving(), {}


def _while_they_agree(batches: Iterator[Logits], exact: Logits) -> Logits | None:
    """All the logits, or none as soon as too many top classes differ."""
    found, done, differing = np.empty_like(exact), 0, 0
    for logits in batches:
        rows = slice(done, done := done + len(logits))
        found[rows] = logits
        differing += np.sum(logits.argmax(axis=1) != exact[rows].argmax(axis=1))
        if differing > (1 - LEAST_AGREEMENT) * len(exact):
            return None
    return found


def _candidates(spec: NetworkSpec, hardware: Hardware, thin: bool) -> Iterator[Serving]:
    if hardware.exact:
        return
    usable: dict[Literal["int8", "bf16"], bool] = {"int8": hardware.int8, "bf16": hardware.bf16}
    fast = [precision for precision in usable if usable[precision]]
    # A mean over the tiles would be changed by merging them.
    thinnings = [
        {round(at * spec.depth): max(round(share * spec.tiles), 1) for at, share in shares.items()}
        for shares in (_THINNINGS if thin and spec.pooling == "token" else ())
    ]
    for precision in fast:
        for thinning in (*thinnings, {}):
            yield Serving(precision=precision, thinning=thinning)
    yield from (Serving(thinning=thinning) for thinning in thinnings)
