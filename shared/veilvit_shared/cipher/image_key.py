"""The image key k_I, which the owner and invited clients hold."""

from typing import Annotated

from pydantic import AfterValidator, Field

from veilvit_shared.protocol.messages import Message


def _checked_permutation(order: tuple[int, ...]) -> tuple[int, ...]:
    if sorted(order) != list(range(len(order))):
        raise ValueError("not a permutation")
    return order


Permutation = Annotated[tuple[int, ...], AfterValidator(_checked_permutation), Field(repr=False)]


class ImageKey(Message):
    blocks: Permutation  # empty in mosaic, where each image has an order of its own
    values: Permutation
    secret: str = Field(pattern=r"^[0-9a-f]{64}$", repr=False)  # keys each image's own choices
