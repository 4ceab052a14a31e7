"""What mosaic or fixed positions will cost, estimated locally before anything is uploaded."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from veilvit_owner.data.listing import Labelled
from veilvit_owner.data.sampling import draw_sample
from veilvit_owner.method.keys import ModelKey
from veilvit_owner.method.model_cipher import encrypt_model
from veilvit_owner.options import Options
from veilvit_owner.reporter import Reporter
from veilvit_owner.workflow.pretrained import network_spec, plain_weights
from veilvit_shared.cipher.base import Cipher
from veilvit_shared.cipher.paper import Paper
from veilvit_shared.cipher.tiling import Pixels, Tiling
from veilvit_shared.nn.architectures import build_network
from veilvit_shared.nn.hardware import choose_hardware
from veilvit_shared.nn.network import scale
from veilvit_shared.training.closed_form import ridge

_MOST_PHOTOS, _LEAST_PHOTOS, _MOST_CLASSES = 200, 40, 48
_MOST_A_CLASS = 40
_SECONDS = 20
_BATCH = 4
_PHOTOS_A_CLASS, _PHOTOS_TO_BLAME_SHAPE = 4, 10
_LARGE_LOSS = 35


class Estimate(NamedTuple):
    photos: int
    classes: int
    chosen: float  # the probe's accuracy under the model's own keys
    paper: float  # and in paper with nothing fixed
    in_mosaic: bool = True

    def __str__(self) -> str:
        ways = ("in mosaic", "in paper") if self.in_mosaic else ("with them", "without")
        probe = (
            f"A quick local probe on {self.photos} photos of {self.classes} classes scores "
            f"{self.chosen:.2f} {ways[0]} and {self.paper:.2f} {ways[1]}."
        )
        advice = Paper.warning if self.in_mosaic else "They do not keep the keys from a server."
        return f"Estimate: {self._cost()} {probe} {advice}"

    def _cost(self) -> str:
        what = "mosaic" if self.in_mosaic else "the fixed positions"
        if self.photos < _PHOTOS_A_CLASS * self.classes or self.paper < 0.15 + 1 / self.classes:
            return f"these photos are too few or too hard to tell what {what} will cost."
        variance = sum(share * (1 - share) for share in (self.paper, self.chosen)) / self.photos
        margin = 2 * math.sqrt(variance)
        # A rule of thumb: fine-tuning on plenty of photos at best squares the probe's error rate.
        least = round(100 * max((1 - self.chosen) ** 2 - (1 - self.paper) - margin, 0))
        most = round(100 * (self.paper - self.chosen + margin))
        if most <= 0:
            return f"{what} should cost little accuracy."
        cost = f"{what} may cost {least} to {most} points of accuracy, less with more photos."
        enough = self.photos >= _PHOTOS_TO_BLAME_SHAPE * self.classes
        if self.in_mosaic and most >= _LARGE_LOSS and enough:
            cost += " These classes seem to differ in shape, which mosaic hides."
        return cost


def estimate_cost(
    photos: Sequence[Labelled], options: Options, key: ModelKey, cipher: Cipher, reporter: Reporter
) -> Estimate:
    """Fit a linear classifier on the frozen backbone, as each scheme would show it the photos."""
    largest = dict(Counter(photo.label for photo in photos).most_common(_MOST_CLASSES))
    photos = [photo for photo in photos if photo.label in largest]
    window = cipher.tiling.window
    backbone, paper = options.backbone, replace(options, scheme="paper").tiling(window=window)
    most = min(_MOST_PHOTOS, _MOST_A_CLASS * len(largest))
    whole, cut = (draw_sample(photos, most, tiling, reporter) for tiling in (paper, cipher.tiling))
    as_chosen, in_paper = Probe(backbone, cipher.tiling, key), Probe(backbone, paper)
    order = np.arange(paper.tiles)
    if not options.geometry.has_positions:  # then blocks stay scrambled in paper too
        np.random.default_rng(0).shuffle(order)
    count, deadline = len(whole.labels), time.monotonic() + _SECONDS
    for start in range(0, count, _BATCH):
        if (
            start >= max(_LEAST_PHOTOS, _PHOTOS_A_CLASS * len(largest))
            and time.monotonic() > deadline
        ):
            break
        batch = slice(start, start + _BATCH)
        as_chosen.add(cipher.encrypt(cut.pixels[batch]))
        in_paper.add(paper.cut(whole.pixels[batch])[:, order])
        used = whole.labels[: batch.stop]
        reporter.progress("Estimating the cost in accuracy", len(used) / count)
    accuracies = as_chosen.accuracy(used), in_paper.accuracy(used)
    return Estimate(len(used), len(largest), *accuracies, cipher.has_gaps)


class Probe:
    """A linear classifier on a frozen backbone's last few layers."""

    def __init__(self, backbone: str, tiling: Tiling, key: ModelKey | None = None) -> None:
        spec = network_spec(backbone, tiling, classes=2)
        self._hardware = choose_hardware()
        weights = plain_weights(backbone, spec)
        self._network = build_network(spec, encrypt_model(weights, key) if key else weights)
        self._network.to(self._hardware.device)
        self._features: list[Tensor] = []

    def add(self, tiles: Pixels) -> None:
        network, summaries = self._network, []
        with torch.inference_mode(), self._hardware.autocast():
            tokens = network.embed(
                scale(torch.tensor(tiles, device=self._hardware.device).flatten(2))
            )
            for layer in range(network.spec.depth):
                tokens = network.run(tokens, layer, layer + 1)
                normal = functional.layer_norm(tokens.float().flatten(1, -2), tokens.shape[-1:])
                summaries.append(torch.cat([normal[:, 0], normal.mean(dim=1)], dim=1))
        self._features.append(torch.cat(summaries[-4:], dim=1).cpu())

    def accuracy(self, names: list[str]) -> float:
        """Each photo is scored as if it had been left out of the fit."""
        classes, numbers = np.unique(names, return_inverse=True)
        fit = ridge(torch.cat(self._features), torch.tensor(numbers), len(classes))
        return float(np.mean(fit.left_out.argmax(dim=1).numpy() == numbers))
