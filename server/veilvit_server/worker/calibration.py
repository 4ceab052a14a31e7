"""Settling how a trained network answers: from which tiles, how confidently, and to what."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from veilvit_server.serving.familiarity import Familiarity
from veilvit_shared.nn.hardware import Hardware
from veilvit_shared.nn.network import Features, TileNetwork
from veilvit_shared.training.closed_form import calibrating_scale
from veilvit_shared.training.examples import Examples, Indices, class_by_class, pieces

_MOST_IMAGES = 2000
_FAMILIAR_IMAGES, _FAMILIAR_IMAGES_A_CLASS = 512, 6


class Calibration(NamedTuple):
    set_size: int | None
    familiarity: Familiarity
    features: Features  # of the first validation images


def features_of(
    network: TileNetwork,
    set_size: int | None,
    examples: Examples,
    hardware: Hardware,
    images: Indices | None = None,
) -> Features:
    """By default, of the first images."""
    images = np.arange(len(examples.labels))[:_MOST_IMAGES] if images is None else images
    batches = (examples.tiles[piece] for piece in pieces(images, hardware.batch))
    network.to(hardware.device)
    return np.concatenate([network.query_features(each, hardware, set_size) for each in batches])


def calibrate(
    network: TileNetwork,
    set_size: int | None,
    train: Examples,
    validation: Examples,
    hardware: Hardware,
) -> Calibration:
    """It scales the head so that confidence fits the validation set.

    Answers come from sets of `set_size` tiles, unless all the tiles at once do better. The loss
    tells those two apart on fewer images than accuracy does.
    """
    fits = []
    for size in dict.fromkeys([set_size, None]):
        features = features_of(network, size, validation, hardware)
        scores = torch.tensor(network.logits_from(features))
        labels = torch.tensor(validation.labels[: len(scores)])
        factor = calibrating_scale(scores, labels)
        fits.append((float(cross_entropy(scores * factor, labels)), factor, size, features))
    _, factor, size, features = min(fits, key=lambda fit: fit[0])
    for parameter in network.head.parameters():
        parameter.data *= factor
    count = max(_FAMILIAR_IMAGES, _FAMILIAR_IMAGES_A_CLASS * network.spec.classes)
    images = class_by_class(train.labels)[:count]
    taught = features_of(network, size, train, hardware, images)
    return Calibration(size, Familiarity.fit(taught, train.labels[images], features), features)
