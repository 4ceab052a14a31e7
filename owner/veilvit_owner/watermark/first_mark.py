"""The mark in a record of version 1, which can still be read but is no longer made.

Its activations are those of the last trained layers on random probes, less the public model's.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from veilvit_owner.watermark.bits import BITS, BitKeys
from veilvit_owner.watermark.restoring import change_in, cosine
from veilvit_owner.watermark.verdict import Tensors, Verdict
from veilvit_shared.nn.network import Weights

PROBES = 32
_THRESHOLD = 0.25  # the likeness at which a tenth of the bits come out wrong
_LEAST_DEVIATIONS = 6  # of a chance likeness, which a match must exceed however noisy it is
_VECTORS = ("own", "sizes", "control")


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
class FirstMark:
    keys: BitKeys
    probes: dict[str, Probes]
    own: Tensor  # the paper's f
    sizes: Tensor  # of each layer's part of it, before they were made alike
    control: Tensor  # where an independent fine-tune points, as a unit vector

    def compare(self, suspect: Tensors, public: Tensors) -> Verdict:
        reading = _read(suspect, self.probes, public)
        direction, found = _direction(reading.activations), int(reading.kept.count_nonzero())
        # A suspect with no change of its own has no direction, so it is given an unrelated one.
        direction = _centred(direction if direction.any() else self.own.roll(1), self.control)
        likeness, weight = cosine(direction, self.own), self._share_not_noise(reading)
        # Scaled to hold as much of f as f does, a stranger's activations swamp the mark.
        foreign = direction * self.own.norm() / max(likeness, 1e-4) - self.own
        rate = self.keys.bit_error_rate(self.own + weight * foreign)
        alike = likeness >= weight * _THRESHOLD / 2
        return Verdict.of(rate, likeness, alike, found, list(self.probes), suspect, public)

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

    def shapes(self, layers: Tensors) -> dict[str, tuple[int, ...]]:
        size = len(layers) * PROBES**2
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("d", "own", "control"), (size,))
        for name, layer in layers.items():
            units, inputs = layer.flatten(1).shape
            shapes |= {f"readings/{name}": (units, PROBES), f"inputs/{name}": (inputs, PROBES)}
        return shapes | {"a": (BITS, size), "bits": (BITS,), "sizes": (len(layers),)}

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
