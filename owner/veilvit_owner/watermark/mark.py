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
from veilvit_owner.watermark.kinship import refuse_unless_unrelated
from veilvit_owner.watermark.restoring import change_in, cosine
from veilvit_shared.errors import InputError
from veilvit_shared.network import Weights

Tensors = Mapping[str, Tensor]

MOST_LAYERS, PROBES = 24, 32
_SHARED_DIRECTIONS = 1 / 8  # of a layer's rank
_MOST_AVOIDED = 0.7  # of the change; what is left must outlast pruning and rounding
_EVEN_ODDS = 0.15  # the likeness at which a tenth of the bits come out wrong
_LEAST_DEVIATIONS = 6  # of a chance likeness, which a match must exceed however noisy it is


class Verdict(NamedTuple):
    match: bool
    bit_error_rate: float
    likeness: float  # the cosine of the suspect's activations and the owner's
    layers_found: int
    layers: int


class Probes(NamedTuple):
    inputs: Tensor  # (the layer's inputs, probes)
    readings: Tensor  # (the layer's units, probes): the mixes of its units that are read


@dataclass(frozen=True)
class Mark:
    keys: BitKeys
    probes: dict[str, Probes]
    own: Tensor  # the paper's f
    control: Tensor  # where an independent fine-tune points, as a unit vector

    @classmethod
    def make(cls, model: Tensors, control: Tensors, public: Tensors, seed: int) -> Self:
        random = np.random.default_rng(seed)
        probes = {}
        for name in reversed(trained_layers(model, public)):
            change = change_in(model, name, public[name].flatten(1))
            if change is not None:
                probes[name] = _probes_for(change.matrix, random)
            if len(probes) == MOST_LAYERS:
                break
        if not probes:
            raise InputError(
                "This model's blocks are the public ones: only its head was trained, so there is "
                "nothing of your own to mark.",
                "Add photos or train for more epochs, then register again.",
            )
        shared = functional.normalize(_activations(control, probes, public)[0], dim=0)
        own = _centred(_activations(model, probes, public)[0], shared)
        keys = BitKeys.draw(len(own), random)
        tolerated = keys.margin / -NormalDist().inv_cdf(MATCH_BELOW) * math.sqrt(len(own))
        own *= tolerated / math.tan(math.acos(_EVEN_ODDS))
        return cls(keys.tied_to(own), probes, own, shared)

    def compare(self, suspect: Tensors, public: Tensors) -> Verdict:
        activations, roundings = _activations(suspect, self.probes, public)
        # A suspect with no change of its own has no direction, so it is given an unrelated one.
        direction = _centred(activations if activations.any() else self.own.roll(1), self.control)
        likeness, found = cosine(direction, self.own), len(roundings)
        # Scaled to hold as much of f as f does, a stranger's activations swamp the mark.
        foreign = direction * self.own.norm() / max(likeness, 1e-4) - self.own
        # Rounding can dwarf a brief training run, and says nothing of whose model it is.
        least = _LEAST_DEVIATIONS / math.sqrt(len(self.own)) / _EVEN_ODDS
        weight = max(math.sqrt(1 - sum(roundings) / max(found, 1)), least)
        rate = self.keys.bit_error_rate(self.own + weight * foreign)
        if rate < MATCH_BELOW and not likeness >= weight * _EVEN_ODDS / 2:
            raise InputError(
                "These keys match a model that is nothing like the registered one.",
                "`watermark register` did not make them: don't trust the record.",
            )
        if rate >= MATCH_BELOW and found < len(self.probes) / 2:
            refuse_unless_unrelated(suspect, public, list(self.probes), found)
        return Verdict(rate < MATCH_BELOW, rate, round(likeness, 4), found, len(self.probes))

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
        return self.keys._asdict() | probes | {"own": self.own, "control": self.control}

    @classmethod
    def from_tensors(cls, tensors: Tensors, layers: list[str]) -> Self:
        keys = BitKeys(*(tensors[part] for part in BitKeys._fields))
        probes = {n: Probes(*(tensors[f"{part}/{n}"] for part in Probes._fields)) for n in layers}
        return cls(keys, probes, tensors["own"], tensors["control"])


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


def _activations(
    model: Tensors, probes: dict[str, Probes], public: Tensors
) -> tuple[Tensor, list[float]]:
    """Each layer counts alike. Also, for each that was found, the share that is rounding."""
    activations, roundings = torch.zeros(len(probes), PROBES**2), []
    for row, (name, probe) in zip(activations, probes.items(), strict=True):
        if change := change_in(model, name, public[name].flatten(1)):
            row.copy_((probe.readings.T @ change.matrix @ probe.inputs).flatten())
            roundings.append(change.rounding)
    return functional.normalize(activations).flatten(), roundings


def _centred(activations: Tensor, control: Tensor) -> Tensor:
    return functional.normalize(activations - activations.dot(control) * control, dim=0)
