"""Settling how a trained network answers: from sets of tiles or from all, and how confidently."""

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from veilvit_shared.nn.hardware import Hardware
from veilvit_shared.nn.network import Logits, TileNetwork
from veilvit_shared.training.closed_form import calibrating_scale
from veilvit_shared.training.examples import Examples, pieces

_MOST_IMAGES = 2000


def validation_logits(
    network: TileNetwork, set_size: int | None, validation: Examples, hardware: Hardware
) -> Logits:
    """Of the first images."""
    batches = pieces(np.arange(len(validation.labels))[:_MOST_IMAGES], hardware.batch)
    network.to(hardware.device)
    return np.concatenate(
        [network.logits(validation.tiles[n], hardware, set_size) for n in batches]
    )


def calibrate(
    network: TileNetwork, set_size: int | None, validation: Examples, hardware: Hardware
) -> int | None:
    """Scale the head so that confidence fits the validation set.

    It gives back `set_size`, or None if all the tiles at once do better. The loss tells those two
    apart on fewer images than accuracy does.
    """
    fits = []
    for size in dict.fromkeys([set_size, None]):
        scores = torch.tensor(validation_logits(network, size, validation, hardware))
        labels = torch.tensor(validation.labels[: len(scores)])
        factor = calibrating_scale(scores, labels)
        fits.append((float(cross_entropy(scores * factor, labels)), factor, size))
    _, factor, size = min(fits, key=lambda fit: fit[0])
    for parameter in network.head.parameters():
        parameter.data *= factor
    return size
