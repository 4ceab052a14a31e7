"""What mosaic will cost on these photos, estimated locally before anything is uploaded."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from veilvit_owner.checkpoints import find_checkpoint, network_spec, plain_weights
from veilvit_owner.datasets import Labelled
from veilvit_owner.options import PAPER_WARNING, Options
from veilvit_owner.reporter import Reporter
from veilvit_owner.sampling import draw_sample
from veilvit_shared.cipher import Cipher
from veilvit_shared.hardware import choose_hardware
from veilvit_shared.network import TileNetwork
from veilvit_shared.tiling import Pixels, Tiling

_MOST_PHOTOS, _LEAST_PHOTOS, _MOST_CLASSES = 200, 40, 10
_MOST_A_CLASS = 40
_SECONDS = 20
_BATCH = 10
_PHOTOS_A_CLASS = 4
_LARGE_LOSS = 35


class Estimate(NamedTuple):
    photos: int
    classes: int
    mosaic: float
    paper: float

    def __str__(self) -> str:
        probe = (
            f"A quick local probe on {self.photos} photos of {self.classes} classes scores "
            f"{self.mosaic:.2f} in mosaic and {self.paper:.2f} in paper."
        )
        return f"Estimate: {self._cost()} {probe} {PAPER_WARNING}"

    def _cost(self) -> str:
        if self.photos < _PHOTOS_A_CLASS * self.classes or self.paper < 0.15 + 1 / self.classes:
            return "these photos are too few or too hard to tell what mosaic will cost."
        # A rule of thumb: fine-tuning on plenty of photos at best squares the probe's error rate.
        least = round(100 * max((1 - self.mosaic) ** 2 - (1 - self.paper), 0))
        most = round(100 * (self.paper - self.mosaic))
        if most <= 0:
            return "mosaic should cost little accuracy."
        cost = f"mosaic may cost {least} to {most} points of accuracy, less with more photos."
        if most >= _LARGE_LOSS:
            cost += " These classes seem to differ in shape, which mosaic hides."
        return cost


def estimate_cost(
    photos: Sequence[Labelled], backbone: str, mosaic: Cipher, reporter: Reporter
) -> Estimate:
    """Fit a linear classifier on the frozen backbone, as each scheme would show it the photos."""
    largest = dict(Counter(photo.label for photo in photos).most_common(_MOST_CLASSES))
    photos = [photo for photo in photos if photo.label in largest]
    paper = Options(scheme="paper", backbone=backbone).tiling()
    most = min(_MOST_PHOTOS, _MOST_A_CLASS * len(largest))
    whole, cut = (draw_sample(photos, most, tiling, reporter) for tiling in (paper, mosaic.tiling))
    in_mosaic, in_paper = Probe(backbone, mosaic.tiling), Probe(backbone, paper)
    count, deadline = len(whole.labels), time.monotonic() + _SECONDS
    for start in range(0, count, _BATCH):
        if start >= _LEAST_PHOTOS and time.monotonic() > deadline:
            break
        batch = slice(start, start + _BATCH)
        in_mosaic.add(mosaic.unkeyed_tiles(cut.pixels[batch])[0])
        in_paper.add(paper.cut(whole.pixels[batch]))
        used = whole.labels[: batch.stop]
        reporter.progress("Estimating mosaic's cost", len(used) / count)
    return Estimate(len(used), len(largest), in_mosaic.accuracy(used), in_paper.accuracy(used))


class Probe:
    """A linear classifier on a frozen backbone's last few blocks."""

    def __init__(self, backbone: str, tiling: Tiling) -> None:
        spec = network_spec(backbone, tiling, classes=2)
        self._hardware = choose_hardware()
        self._network = TileNetwork(spec, plain_weights(find_checkpoint(backbone), spec))
        self._network.to(self._hardware.device)
        self._features: dict[object, list[Tensor]] = defaultdict(list)
        for block in self._network.blocks[-4:]:
            block.register_forward_hook(self._keep)

    def add(self, tiles: Pixels) -> None:
        self._network.logits(tiles.reshape(*tiles.shape[:2], -1), self._hardware)

    def accuracy(self, names: list[str]) -> float:
        """Ridge regression, scored on each photo as if it had been left out of the fit."""
        labels = torch.tensor(np.unique(names, return_inverse=True)[1])
        features = torch.cat([torch.cat(batches) for batches in self._features.values()], dim=1)
        standard = ((features - features.mean(dim=0)) / (features.std(dim=0) + 1e-6)).double()
        kernel = standard @ standard.T / standard.shape[1] + 1  # the constant is the intercept
        inverse = torch.linalg.inv(kernel + 0.3 * torch.eye(len(kernel)))
        wanted = functional.one_hot(labels).double()
        left_out = wanted - inverse @ wanted / inverse.diagonal()[:, None]
        return float((left_out.argmax(dim=1) == labels).double().mean())

    def _keep(self, block: object, _inputs: object, tokens: Tensor) -> None:
        tokens = functional.layer_norm(tokens.float(), tokens.shape[-1:])
        self._features[block].append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], 1).cpu())
