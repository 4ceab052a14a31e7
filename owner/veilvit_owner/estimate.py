"""What mosaic will cost on these photos, estimated locally before anything is uploaded."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from veilvit_owner.checkpoints import find_checkpoint, network_spec, plain_weights
from veilvit_owner.datasets import Labelled
from veilvit_owner.options import Options
from veilvit_owner.reporter import Reporter
from veilvit_owner.sampling import draw_sample
from veilvit_shared.cipher import Cipher
from veilvit_shared.hardware import choose_hardware
from veilvit_shared.network import TileNetwork, scale
from veilvit_shared.tiling import Pixels

PAPER_WARNING = (
    "With --scheme paper, a server that tries can recover the key and rebuild every photo whole."
)
_MOST_PHOTOS, _LEAST_PHOTOS, _MOST_CLASSES = 200, 40, 10
_SECONDS = 20
_BATCH = 10
_LARGE_LOSS = 0.3


class Estimate(NamedTuple):
    photos: int
    classes: int
    mosaic: float
    paper: float

    @property
    def costly(self) -> bool:
        return self.paper - self.mosaic >= _LARGE_LOSS

    def __str__(self) -> str:
        loss = round(100 * (self.paper - self.mosaic))
        cost = f"about {loss} points of accuracy" if loss > 0 else "little accuracy"
        outlook = (
            "These classes seem to differ in shape, which mosaic hides; expect a large loss."
            if self.costly
            else "Fine-tuning on all the photos usually narrows the gap."
        )
        return (
            f"Estimate: mosaic may cost {cost}. A quick local probe on {self.photos} photos of "
            f"{self.classes} classes scores {self.mosaic:.2f} in mosaic and {self.paper:.2f} in "
            f"paper. {outlook} {PAPER_WARNING}"
        )


def estimate_cost(
    photos: Sequence[Labelled], backbone: str, mosaic: Cipher, reporter: Reporter
) -> Estimate:
    """Fit a linear classifier on the frozen backbone, as each scheme would show it the photos."""
    largest = dict(Counter(photo.label for photo in photos).most_common(_MOST_CLASSES))
    photos = [photo for photo in photos if photo.label in largest]
    paper = Options(scheme="paper", backbone=backbone).tiling()
    whole, cut = (draw_sample(photos, _MOST_PHOTOS, t, reporter) for t in (paper, mosaic.tiling))
    checkpoint = find_checkpoint(backbone)
    specs = [network_spec(backbone, tiling, len(largest)) for tiling in (mosaic.tiling, paper)]
    networks = [TileNetwork(spec, plain_weights(checkpoint, spec)) for spec in specs]
    in_mosaic, in_paper = [], []
    count, deadline = len(whole.labels), time.monotonic() + _SECONDS
    for start in range(0, count, _BATCH):
        if start >= _LEAST_PHOTOS and time.monotonic() > deadline:
            break
        batch = slice(start, start + _BATCH)
        in_mosaic.append(_features(networks[0], mosaic.unkeyed_tiles(cut.pixels[batch])[0]))
        in_paper.append(_features(networks[1], paper.cut(whole.pixels[batch])))
        reporter.progress("Estimating mosaic's cost", min((start + _BATCH) / count, 1))
    used = whole.labels[: sum(map(len, in_paper))]
    labels = torch.tensor(np.unique(used, return_inverse=True)[1])
    scores = (_left_out_accuracy(torch.cat(f), labels) for f in (in_mosaic, in_paper))
    return Estimate(len(used), len(largest), *scores)


def _features(network: TileNetwork, tiles: Pixels) -> Tensor:
    """The class token and the mean tile after each of the last few blocks."""
    hardware, found = choose_hardware(), []

    def keep(_block: object, _inputs: object, tokens: Tensor) -> None:
        tokens = functional.layer_norm(tokens.float(), tokens.shape[-1:])
        found.extend([tokens[:, 0], tokens[:, 1:].mean(dim=1)])

    hooks = [block.register_forward_hook(keep) for block in network.blocks[-4:]]
    with torch.no_grad(), hardware.autocast():
        network.to(hardware.device)(scale(torch.tensor(tiles, device=hardware.device).flatten(2)))
    for hook in hooks:
        hook.remove()
    return torch.cat(found, dim=1).cpu()


def _left_out_accuracy(features: Tensor, labels: Tensor) -> float:
    """Ridge regression, scored on each photo as if it had been left out of the fit."""
    standard = ((features - features.mean(dim=0)) / (features.std(dim=0) + 1e-6)).double()
    kernel = standard @ standard.T / standard.shape[1] + 1  # the constant is the intercept
    inverse = torch.linalg.inv(kernel + 0.3 * torch.eye(len(kernel)))
    wanted = functional.one_hot(labels).double()
    left_out = wanted - inverse @ wanted / inverse.diagonal()[:, None]
    return float((left_out.argmax(dim=1) == labels).double().mean())
