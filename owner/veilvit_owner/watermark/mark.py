"""A mark that rests on what one training run added to a public model.

Its activations are those of the last trained layers on synthetic probes, less the public model's.
The probes avoid the directions in which a layer changed most: all fine-tunes share those.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from veilvit_owner.watermark.bits import MATCH_BELOW, BitKeys
from veilvit_owner.watermark.restoring import change_in, cosine, is_matrix
from veilvit_shared.errors import InputError
from veilvit_shared.network import Weights

Tensors = Mapping[str, Tensor]

MOST_LAYERS, PROBES = 24, 32
_SHARED_DIRECTIONS = 1 / 8  # of a layer's rank
_MOST_AVOIDED = 0.7  # of the change; what is left must outlast pruning and rounding
_EVEN_ODDS = 0.15  # the likeness at which a tenth of the bits come out wrong
_LEAST_DEVIATIONS = 6  # of a chance likeness, which a match must exceed however noisy it is
_LEAST_MATRICES = 4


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
        random = torch.Generator().manual_seed(seed)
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
        if rate < MATCH_BELOW and likeness < weight * _EVEN_ODDS / 2:
            raise InputError(
                "These keys match a model that is nothing like the registered one.",
                "`watermark register` did not make them: don't trust the record.",
            )
        if rate >= MATCH_BELOW and found < len(self.probes) / 2:
            _refuse_unless_unrelated(suspect, public, found)
        return Verdict(rate < MATCH_BELOW, rate, round(likeness, 4), found, len(self.probes))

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


def _probes_for(change: Tensor, random: torch.Generator) -> Probes:
    left, strengths, right = torch.linalg.svd(change, full_matrices=False)
    shares = strengths.square().cumsum(dim=0) / strengths.square().sum()
    count = min(round(_SHARED_DIRECTIONS * len(right)), int((shares < _MOST_AVOIDED).sum()) + 1)

    def noise_outside(directions: Tensor) -> Tensor:
        noise = torch.randn(len(directions), PROBES, generator=random)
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


def _refuse_unless_unrelated(suspect: Tensors, public: Tensors, found: int) -> None:
    """With few of the marked layers in sight, only a plainly different network is cleared."""
    large = [tensor for tensor in suspect.values() if tensor.numel() > 4096]
    packed = any(t.dtype in (torch.uint8, torch.int16, torch.int32) for t in large)
    related = found or any(
        name in suspect and suspect[name].shape == t.shape and cosine(suspect[name], t) > 0.5
        for name, t in public.items()
        if t.ndim > 1
    )
    if packed:
        cause = "its weights are packed into integers"
    elif related:
        cause = "it comes from the same public model, but lacks most of the marked layers"
    elif sum(map(is_matrix, large)) < _LEAST_MATRICES:
        cause = "it holds too few weights to be a network"
    else:
        return
    raise InputError(
        f"The suspect can't be compared: {cause}.",
        "Give the whole model in one safetensors file, in floats or plain int8.",
    )
