"""What a comparison of a suspect with a mark comes to."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from torch import Tensor

from veilvit_owner.watermark.bits import MATCH_BELOW
from veilvit_owner.watermark.restoring import refuse_unless_unrelated
from veilvit_shared.errors import InputError

Tensors = Mapping[str, Tensor]


class Verdict(NamedTuple):
    match: bool
    bit_error_rate: float
    likeness: float  # 1 for the owner's model, and about 0 for a stranger's
    layers_found: int
    layers: int

    @classmethod
    def of(
        cls,
        rate: float,
        likeness: float,
        alike: bool,
        found: int,
        layers: list[str],
        suspect: Tensors,
        public: Tensors,
    ) -> Self:
        """`alike` says whether honest keys could give a match at this likeness."""
        if rate < MATCH_BELOW and not alike:
            raise InputError(
                "These keys match a model that is nothing like the registered one.",
                "`watermark register` did not make them: don't trust the record.",
            )
        if rate >= MATCH_BELOW and found < len(layers) / 2:
            refuse_unless_unrelated(suspect, public, layers, found)
        return cls(rate < MATCH_BELOW, rate, round(likeness, 4), found, len(layers))
