"""A mark that rests on what one training run added to a public model.

Its activations are those of the last trained layers on synthetic probes, less the public model's.
The probes avoid the directions in which a layer changed most: all fine-tunes share those.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from veilvit_owner.watermark.bits import MATCH_BELOW, BitKeys, normal
from veilvit_owner.watermark.restoring import change_in, cosine, refuse_unless_unrelated
from veilvit_shared.errors import InputError
from veilvit_shared.nn.network import Weights

Tensors = Mapping[str, Tensor]

MOST_LAYERS, PROBES = 24, 32
_SHARED_DIRECTIONS = 1 / 4  # of a layer's rank
_MOST_AVOIDED = 0.9  # of the change; what is left must outlast pruning and rounding
_THRESHOLD = 0.25  # the likeness at which a tenth of the bits come out wrong
_LEAST_DEVIATIONS = 6  # of a chance likeness, which a match must exceed however noisy it is
_VECTORS = ("own", "sizes", "control")


class Verdict(NamedTuple):
    match: bool
    bit_error_rate: float
    likeness: float  # the cosine of the suspect's activations and the owner's
    layers_found: int
    layers: int


class Probes(NamedTuple):
    inputs: Tensor  # (the layer's inputs, probes)
    readings: Tensor  # (the layer's units, probes): the mixes of its units that are read

    def read(self, change: Tensor) -> Tensor:
        return (self.readings.T @ change @ self.inputs).flatten()


class _Reading(NamedTuple):
    """A row for each marked layer, which is zero if the layer was not found."""

    activations: Tensor
    kept: Tensor
    noise: Tensor


@dataclass(frozen=True)
class Mark:
    keys: BitKeys
    probes: dict[str, Probes]
    own: Tensor  # the paper's f
    sizes: Tensor  # of each layer's part of it, before they were made alike
    control: Tensor  # where an independent fine-tune points, as a unit vector

    @classmethod
    def make(cls, model: Tensors, control: Tensors, public: Tensors, seed: int) -> Self:
        random = np.random.default_rng(seed)
        probes, rows = {}, []
        for name in reversed(trained_layers(model, public)):
            change = change_in(model, name, public[name].flatten(1))
            if change is not None:
                probes[name] = _probes_for(change.matrix, random)
                rows.append(probes[name].read(change.matrix))
            if len(probes) == MOST_LAYERS:
                break
        if not probes:
            raise InputError(
                "This model's layers are the public ones: only its head was trained, so there is "
                "nothing of your own to mark.",
                "Add photos, or train again with more --epochs or with --recipe paper.",
            )
        shared = _direction(_read(control, probes, public).activations)
        activations = torch.stack(rows)
        own = _centred(_direction(activations), shared)
        keys = BitKeys.draw(len(own), random)
        tolerated = keys.margin / -NormalDist().inv_cdf(MATCH_BELOW) * math.sqrt(len(own))
        own *= tolerated / math.tan(math.acos(_THRESHOLD))
        return cls(keys.tied_to(own), probes, own, activations.norm(dim=1), shared)

    def compare(self, suspect: Tensors, public: Tensors) -> Verdict:
        reading = _read(suspect, self.probes, public)
        direction, found = _direction(reading.activations), int(reading.kept.count_nonzero())
        # A suspect with no change of its own has no direction, so it is given an unrelated one.
        direction = _centred(direction if direction.any() else self.own.roll(1), self.control)
        likeness, weight = cosine(direction, self.own), self._share_not_noise(reading)
        # Scaled to hold as much of f as f does, a stranger's activations swamp the mark.
        foreign = direction * self.own.norm() / max(likeness, 1e-4) - self.own
        rate = self.keys.bit_error_rate(self.own + weight * foreign)
        if rate < MATCH_BELOW and not likeness >= weight * _THRESHOLD / 2:
            raise InputError(
                "These keys match a model that is nothing like the registered one.",
                "`watermark register` did not make them: don't trust the record.",
            )
        if rate >= MATCH_BELOW and found < len(self.probes) / 2:
            refuse_unless_unrelated(suspect, public, list(self.probes), found)
        return Verdict(rate < MATCH_BELOW, rate, round(likeness, 4), found, len(self.probes))

    def _share_not_noise(self, reading: _Reading) -> float:
        """Rounding and pruning can dwarf a brief training run, and don't say whose it was.

        What is left never counts as less than the owner's change, which would flatter a stranger.
        """
        energies = reading.activations.square().sum(dim=1)
        left = torch.maximum(energies - PROBES**2 * reading.noise, (reading.kept * self.sizes) ** 2)
        shares = (left / energies).clamp(max=1).sqrt()[energies > 0]
        least = _LEAST_DEVIATIONS / math.sqrt(max(len(shares), 1) * PROBES**2) / _THRESHOLD
        return max(shares.mean().item() if len(shares) else 1, least)

    @property
    def is_sound(self) -> bool:
        """Probes that repeat each other, or values that are not numbers, would match anything."""
        sets = [each for probes in self.probes.values() for each in probes]
        return (
            all(tensor.isfinite().all() for tensor in self.tensors().values())
            and all(torch.allclose(each.T @ each, torch.eye(PROBES), atol=1e-3) for each in sets)
            and bool(self.control.norm() < 1.001)
        )

    def tensors(self) -> Weights:
        probes = {
            f"{part}/{name}": tensor
            for name, probe in self.probes.items()
            for part, tensor in probe._asdict().items()
        }
        return self.keys._asdict() | probes | {part: getattr(self, part) for part in _VECTORS}

    @classmethod
    def from_tensors(cls, tensors: Tensors, layers: list[str]) -> Self:
        keys = BitKeys(*(tensors[part] for part in BitKeys._fields))
        probes = {n: Probes(*(tensors[f"{part}/{n}"] for part in Probes._fields)) for n in layers}
        return cls(keys, probes, *(tensors[part] for part in _VECTORS))


def is_keyless(name: str) -> bool:
    """Whether a tensor is the same under every key, and in every order of the classes."""
    return not name.startswith(("patch_embed.proj", "pos_embed", "head."))


def trained_layers(model: Tensors, public: Tensors) -> list[str]:
    return [
        name
        for name, tensor in public.items()
        if is_keyless(name) and name.endswith("weight") and tensor.ndim > 1
        if not torch.equal(model[name], tensor)
    ]


def _probes_for(change: Tensor, random: np.random.Generator) -> Probes:
    left, strengths, right = torch.linalg.svd(change, full_matrices=False)
    shares = strengths.square().cumsum(dim=0) / strengths.square().sum()
    count = min(round(_SHARED_DIRECTIONS * len(right)), int((shares < _MOST_AVOIDED).sum()) + 1)

    def noise_outside(directions: Tensor) -> Tensor:
        noise = normal(random, len(directions), PROBES)
        return torch.linalg.qr(noise - directions @ (directions.T @ noise)).Q.contiguous()

    return Probes(noise_outside(right[:count].T), noise_outside(left[:, :count]))


def _read(model: Tensors, probes: dict[str, Probes], public: Tensors) -> _Reading:
    reading = _Reading(torch.zeros(len(probes), PROBES**2), *torch.zeros(2, len(probes)))
    for layer, (name, probe) in enumerate(probes.items()):
        if change := change_in(model, name, public[name].flatten(1)):
            reading.activations[layer] = probe.read(change.matrix)
            reading.kept[layer], reading.noise[layer] = change.kept, change.noise
    return reading


def _direction(activations: Tensor) -> Tensor:
    """Each layer counts alike."""
    return functional.normalize(functional.normalize(activations).flatten(), dim=0)


def _centred(activations: Tensor, control: Tensor) -> Tensor:
    return functional.normalize(activations - activations.dot(control) * control, dim=0)
