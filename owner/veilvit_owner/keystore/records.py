"""A model's keys."""

from collections.abc import Iterable
from typing import Literal, Self

from pydantic import Field

from veilvit_owner.method.keys import ModelKey
from veilvit_shared.cipher import AnyCipher
from veilvit_shared.protocol.messages import Identifier, Message, NetworkSpec


class Normalisation(Message):
    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]


class Keys(Message):
    """keys.json: all that is needed to query or decrypt a model."""

    format: Literal["veilvit-keys"] = "veilvit-keys"
    version: Literal[1, 2, 3] = 1
    key_id: Identifier
    backbone: str
    normalisation: Normalisation
    network: NetworkSpec
    fixed_blocks: int
    fixed_pixels: int
    model_key: ModelKey
    cipher: AnyCipher
    classes: list[str] = Field(repr=False)  # in the server's order
    added_classes: list[Identifier] = Field(default=[])  # a random id for each later class
    earlier_key_ids: list[Identifier] = Field(default=[])  # those that rotations replaced

    def labels(self, names: Iterable[str]) -> list[int]:
        """The numbers by which the server knows these classes."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        return [numbers[name] for name in names]

    @property
    def first_classes(self) -> int:
        """How many the model began with."""
        return len(self.classes) - len(self.added_classes)

    def with_classes(self, count: int) -> Self:
        """As they were when the model had only its first `count` classes."""
        changes = {
            "classes": self.classes[:count],
            "added_classes": self.added_classes[: count - self.first_classes],
            "network": self.network.with_classes(count),
        }
        return self.model_copy(update=changes)

    def rotated_to(self, new: "Keys") -> Self:
        """With the classes that these have now, which may have grown since `new` was made."""
        changes = {name: getattr(new, name) for name in ("key_id", "model_key", "cipher")}
        return self.model_copy(
            update=changes | {"earlier_key_ids": [*self.earlier_key_ids, self.key_id]}
        )
