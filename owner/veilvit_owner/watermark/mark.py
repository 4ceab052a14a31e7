"""A mark that rests on what one training run added to a public model.

Each trained layer is probed along singular vectors of its change. All fine-tunes share the first
few of those, so the mark is read from later ones. It measures how much of the owner's change a
suspect has kept there, which whatever else is added to the weights leaves as it is.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from veilvit_owner.watermark.bits import BITS, MATCH_BELOW, BitKeys
from veilvit_owner.watermark.restoring import change_in
from veilvit_owner.watermark.verdict import Tensors, Verdict
from veilvit_shared.errors import InputError
from veilvit_shared.nn.network import Weights

THRESHOLD = 0.2  # the likeness at which a tenth of the bits come out wrong
_SHARED, _OWN = 2, 32  # probes along the first singular vectors, and along later ones
_SKIPPED_SHARE, _LEAST_SKIPPED = 1 / 8, 16  # of a layer's singular vectors, before the later ones
_LEAST_LAYERS = 4
_DEVIATIONS = 6  # that are allowed for noise


class Probes(NamedTuple):
    inputs: Tensor  # (the layer's inputs, probes)
    readings: Tensor  # (the layer's units, probes): the mixes of its units that are read

    @classmethod
    def along(cls, change: Tensor) -> Self:
        left, _, right = torch.linalg.svd(change, full_matrices=False)
        start = max(round(_SKIPPED_SHARE * len(right)), _LEAST_SKIPPED)
        chosen = [*range(_SHARED), *range(start, start + _OWN)]
        return cls(right[chosen].T.half().contiguous(), left[:, chosen].half().contiguous())

    def read(self, change: Tensor) -> Tensor:
        """Each reading of each probe. For the owner's change, only the diagonal is not zero."""
        return self.readings.T.float() @ change @ self.inputs.float()


@dataclass(frozen=True)
class Mark:
    keys: BitKeys
    probes: dict[str, Probes]
    strengths: Tensor  # (layers, probes): the singular values

    @classmethod
    def make(cls, model: Tensors, public: Tensors, seed: int) -> Self:
        probes, rows = {}, []
        for name in trained_layers(model, public):
            if (change := change_in(model, name, public[name].flatten(1))) is not None:
                probes[name] = Probes.along(change.matrix)
                rows.append(probes[name].read(change.matrix).diagonal())
        if len(probes) < _LEAST_LAYERS:
            raise InputError(
                "This model's layers are the public ones: only its head was trained, so there is "
                "nothing of your own to mark.",
                "Train it again, with --epochs.",
            )
        keys = BitKeys.draw(len(rows) * _OWN, np.random.default_rng(seed))
        strengths = torch.stack(rows)
        return cls(keys.tied_to(_activations(strengths, strengths)), probes, strengths)

    @property
    def own(self) -> Tensor:
        """The paper's f."""
        return _activations(self.strengths, self.strengths)

    def compare(self, suspect: Tensors, public: Tensors) -> Verdict:
        readings, found = torch.zeros(len(self.probes), _SHARED + _OWN, _SHARED + _OWN), 0
        for layer, (name, probes) in enumerate(self.probes.items()):
            if change := change_in(suspect, name, public[name].flatten(1)):
                readings[layer], found = probes.read(change.matrix), found + 1
        likeness, own = self._likeness(readings), self.own
        # The suspect's activations are moved away from f, the further the less it has kept.
        away = _activations(readings.diagonal(dim1=1, dim2=2), self.strengths) - own
        margin = self.keys.tied_to(-own).margin
        tolerated = margin / -NormalDist().inv_cdf(MATCH_BELOW) * math.sqrt(len(own))
        distance = tolerated * (1 / max(likeness, 1e-4) - 1) / (1 / THRESHOLD - 1)
        rate = self.keys.bit_error_rate(own + distance * functional.normalize(away, dim=0))
        alike = likeness >= THRESHOLD / 2
        return Verdict.of(rate, likeness, alike, found, list(self.probes), suspect, public)

    def _likeness(self, readings: Tensor) -> float:
        """The share of the owner's change that some layers have surely kept.

        A thief may reset any layers, so the best ones count, and the allowance for noise grows
        with the number of ways to choose them.
        """
        diagonals, count = readings.diagonal(dim1=1, dim2=2), len(readings)
        shared, kept = (
            (diagonals[:, part] * self.strengths[:, part]).sum(dim=1)
            / self.strengths[:, part].square().sum(dim=1)
            for part in (slice(_SHARED), slice(_SHARED, None))
        )
        stray = (readings - diagonals.diag_embed())[:, _SHARED:, _SHARED:].square().sum(dim=(1, 2))
        variances = stray / (_OWN**2 - _OWN) / self.strengths[:, _SHARED:].square().sum(dim=1)
        order = (kept - 2 * variances.sqrt()).argsort(descending=True)
        sizes = torch.arange(1, count + 1)
        ways = torch.tensor([math.log(math.comb(count, size)) for size in range(1, count + 1)])
        allowances = (variances[order].cumsum(dim=0) * (_DEVIATIONS**2 + 2 * ways)).sqrt()
        surely = ((kept[order].cumsum(dim=0) - allowances) / sizes)[_LEAST_LAYERS - 1 :].max()
        # A stranger who trained far longer has more of everything, and most of the shared part.
        return (surely / shared.median().clamp(min=1)).clamp(0, 1).item()

    @property
    def is_sound(self) -> bool:
        """Probes that repeat each other, or values that are not numbers, would match anything."""
        sets = [each.float() for probes in self.probes.values() for each in probes]
        return (
            all(tensor.isfinite().all() for tensor in self.tensors().values())
            and all(torch.allclose(s.T @ s, torch.eye(s.shape[1]), atol=0.01) for s in sets)
            and len(self.probes) >= _LEAST_LAYERS
        )

    def shapes(self, layers: Tensors) -> dict[str, tuple[int, ...]]:
        """Those that its tensors must have, for these public layers."""
        size, count = len(layers) * _OWN, _SHARED + _OWN
        shapes: dict[str, tuple[int, ...]] = {"a": (BITS, size), "d": (size,), "bits": (BITS,)}
        for name, layer in layers.items():
            units, inputs = layer.flatten(1).shape
            shapes |= {f"readings/{name}": (units, count), f"inputs/{name}": (inputs, count)}
        return shapes | {"strengths": (len(layers), count)}

    def tensors(self) -> Weights:
        probes = {
            f"{part}/{name}": tensor
            for name, probe in self.probes.items()
            for part, tensor in probe._asdict().items()
        }
        return self.keys._asdict() | probes | {"strengths": self.strengths}

    @classmethod
    def from_tensors(cls, tensors: Tensors, layers: list[str]) -> Self:
        keys = BitKeys(*(tensors[part] for part in BitKeys._fields))
        probes = {n: Probes(*(tensors[f"{part}/{n}"] for part in Probes._fields)) for n in layers}
        return cls(keys, probes, tensors["strengths"])


def is_keyless(name: str) -> bool:
    """Whether a tensor is the same under every key, and in every order of the classes."""
    return not name.startswith(("patch_embed.proj", "pos_embed", "head."))


def trained_layers(model: Tensors, public: Tensors) -> list[str]:
    return [
        name
        for name, tensor in public.items()
        if is_keyless(name) and name.endswith("weight") and tensor.ndim > 1
        if min(tensor.flatten(1).shape) >= _LEAST_SKIPPED + _OWN
        if not torch.equal(model[name], tensor)
    ]


def _activations(readings: Tensor, strengths: Tensor) -> Tensor:
    """Each layer counts alike."""
    return (readings[:, _SHARED:] / strengths[:, _SHARED:].norm(dim=1, keepdim=True)).flatten()
