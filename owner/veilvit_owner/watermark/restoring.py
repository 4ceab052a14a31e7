"""Finding a public layer's descendant among a model's tensors, and undoing what disguises it.

Only the public layer guides this, so it can't make a stranger's model look like the owner's.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from veilvit_shared.errors import InputError

_ALIKE = 0.7  # the cosine of a unit and its ancestor; fine-tuning leaves it near 1
_CANDIDATES = 2
_EXTREMES = 12
_LARGE, _LEAST_MATRICES = 4096, 4
_PACKED = (torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.uint64)


class Change(NamedTuple):
    matrix: Tensor
    kept: float  # the share of the weights that are not pruned
    noise: float  # the variance that rounding and pruning have added to a weight


def is_matrix(tensor: Tensor) -> bool:
    """int8 will do without its scales, since each unit is rescaled anyway."""
    return tensor.ndim >= 2 and (tensor.is_floating_point() or tensor.dtype == torch.int8)


def cosine(one: Tensor, other: Tensor) -> float:
    return functional.cosine_similarity(one.flatten().float(), other.flatten(), dim=0).item()


def change_in(model: Mapping[str, Tensor], name: str, public: Tensor) -> Change | None:
    """What training added to the `public` matrix, or None if nothing here descends from it."""
    untouched = None
    for candidate in _candidates(model, name, public):
        if torch.equal(candidate, public):  # a trained copy may lie beside it
            untouched = Change(torch.zeros_like(public), 1, 0)
            continue
        for rows in _first_guesses(candidate, public):
            columns = _nearest(public.T, candidate[rows].T)
            ordered = candidate[:, columns]
            ordered = ordered[_nearest(public, ordered)]
            if (change := _rescaled_change(ordered, public)) is not None:
                kept = ordered.count_nonzero().item() / ordered.numel()
                noise = _rounding_energy(ordered, public) + (1 - kept) * change.square().sum()
                return Change(change, kept, noise.item() / change.numel())
    return untouched


def _candidates(model: Mapping[str, Tensor], name: str, public: Tensor) -> Iterator[Tensor]:
    """The tensor of that name, and then the likeliest under other names or transposed."""
    shaped = [
        (key, matrix)
        for key, tensor in model.items()
        if is_matrix(tensor)
        for matrix in (tensor.flatten(1), tensor.flatten(1).T)
        if matrix.shape == public.shape
    ]
    named = next((matrix for key, matrix in shaped if key == name), None)
    if named is not None:
        yield named.float()
    wanted = _profile(public)

    def unlikeness(matrix: Tensor) -> tuple[bool, float]:
        return cosine(matrix, public) < 0.5, (_profile(matrix.float()) - wanted).norm().item()

    others = sorted((matrix for _, matrix in shaped if matrix is not named), key=unlikeness)
    yield from (matrix.float() for matrix in others[: _CANDIDATES - (named is not None)])


def _profile(matrix: Tensor) -> Tensor:
    """What no reordering changes."""
    norms = torch.cat([matrix.norm(dim=dim).sort().values for dim in (0, 1)])
    return functional.normalize(norms, dim=0)


def _first_guesses(found: Tensor, public: Tensor) -> Iterator[Tensor]:
    """Orders of the rows: if they are in place, if the columns are, and if neither are."""
    yield torch.arange(len(found))
    yield _nearest(public, found)
    wanted, offered = (
        functional.normalize(each.abs().topk(min(_EXTREMES, each.shape[1])).values)
        for each in (public, found)
    )
    yield torch.cdist(wanted.double(), offered.double()).argmin(dim=1)


def _nearest(public: Tensor, found: Tensor) -> Tensor:
    """For each public row, the found one that points most nearly the same way."""
    found = functional.normalize(found)
    if ((functional.normalize(public) * found).sum(dim=1) > 0.99).all():
        return torch.arange(len(found))
    return (public @ found.T).abs().argmax(dim=1)


def _rescaled_change(found: Tensor, public: Tensor) -> Tensor | None:
    """Pruned weights, and units that are no longer like their ancestors, count as unchanged."""
    kept = found != 0
    for dim in (1, 0, 1):
        ancestor = public * kept
        overlap = (found * ancestor).sum(dim, keepdim=True)
        own, ancestral = (each.square().sum(dim, keepdim=True) for each in (found, ancestor))
        alike = overlap.square() > _ALIKE**2 * own * ancestral
        if (ancestral * alike).sum() <= ancestral.sum() / 2:
            return None
        kept &= alike
        found = torch.where(kept, found * ancestral / overlap, 0)
    return found - public * kept


def _rounding_energy(found: Tensor, public: Tensor) -> Tensor:
    """In int8, the least gap between a row's values is its scale. In bf16, each has its own."""
    gaps = found.sort().values.diff()
    scales = gaps.where(gaps > 0, torch.inf).amin(dim=1, keepdim=True).nan_to_num(posinf=0)
    if torch.equal(found, found.bfloat16().float()):
        scales = torch.maximum(scales, 2.0 ** (found.frexp().exponent - 8))
    gains = public.norm(dim=1, keepdim=True) / found.norm(dim=1, keepdim=True).clamp(min=1e-30)
    return (gains * scales).where(found != 0, 0).square().sum() / 12


def refuse_unless_unrelated(
    suspect: Mapping[str, Tensor], public: Mapping[str, Tensor], marked: list[str], found: int
) -> None:
    """For a suspect in which only `found` of the `marked` layers, under half, were recognised."""
    if all(
        name in suspect and is_matrix(suspect[name]) and suspect[name].shape == public[name].shape
        for name in marked
    ):
        return  # they are all there, and they are someone else's
    large = [tensor for tensor in suspect.values() if tensor.numel() > _LARGE]
    if any(tensor.dtype in _PACKED for tensor in large):
        cause = "its weights are packed into integers"
    elif found or _shares_a_bias(suspect, public):
        cause = "it comes from the same public model, but lacks most of the marked layers"
    elif sum(map(is_matrix, large)) < _LEAST_MATRICES:
        cause = "it holds too few weights to be a network"
    else:
        return
    raise InputError(
        f"The suspect can't be compared: {cause}.",
        "Give the whole model in one safetensors file, in floats or plain int8.",
    )


def _shares_a_bias(suspect: Mapping[str, Tensor], public: Mapping[str, Tensor]) -> bool:
    """Under any name. Biases outlast pruning, rounding and fine-tuning."""
    by_shape = defaultdict(list)
    for name, tensor in public.items():
        if name.endswith("bias"):
            by_shape[tensor.shape].append(_pattern(tensor))
    known = {shape: torch.stack(patterns) for shape, patterns in by_shape.items()}
    return any(
        (known[tensor.shape] @ _pattern(tensor)).max() > 0.7
        for tensor in suspect.values()
        if tensor.shape in known and tensor.is_floating_point()
    )


def _pattern(bias: Tensor) -> Tensor:
    """Only signs, so that one huge value or a common offset can't make two strangers alike."""
    return functional.normalize((bias.float() - bias.float().median()).sign(), dim=0)
