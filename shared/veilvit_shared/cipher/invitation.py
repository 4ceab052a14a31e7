"""The file that lets a client query one model. It never passes through the server."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from veilvit_shared.cipher import AnyCipher
from veilvit_shared.files import read_record, write_private
from veilvit_shared.protocol.messages import MAX_CLASSES, Identifier, Message, ModelName, Token


class Invitation(Message):
    format: Literal["veilvit-invitation"] = "veilvit-invitation"
    version: Literal[1, 2, 3] = 1
    id: Identifier | None = None  # by which the owner can revoke it
    server: str
    authority: str | None = Field(default=None, repr=False)  # a private CA's certificate, as PEM
    model: ModelName
    token: Token
    key_id: Identifier
    cipher: AnyCipher
    guard_bursts: bool = False  # whether shots of one scene are lined up, or else refused
    classes: list[str] = Field(min_length=2, max_length=MAX_CLASSES, repr=False)  # server's order
    added_classes: int = Field(default=0, ge=0)  # how many of them an earlier version may lack

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read the file at `path`. Any other kind of file raises InputError."""
        hint = "Ask the model's owner for a file made by `veilvit-owner invite`."
        return read_record(Path(path), cls, "an invitation that this version reads", hint)

    def save(self, path: str | Path) -> None:
        """Write a private file at `path`. If one is there, it raises InputError."""
        write_private(Path(path), self.model_dump_json().encode())
