"""A signed digest of a watermark record, which shows nothing of it and can be published."""

import secrets
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import Field

from veilvit_shared.files import read_record, write_private
from veilvit_shared.protocol.messages import Message

Hex32 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Commitment(Message):
    format: Literal["veilvit-watermark-commitment"] = "veilvit-watermark-commitment"
    version: Literal[1] = 1
    digest: Hex32
    made: str = Field(pattern=r"^[0-9T:-]{19}Z$")  # by the signer's own clock
    public_key: Hex32
    signature: str = Field(pattern=r"^[0-9a-f]{128}$")

    @classmethod
    def sign(cls, digest: str, key: Ed25519PrivateKey) -> Self:
        made, public = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}", key.public_key()
        signature = key.sign(_signed_text(digest, made)).hex()
        return cls(
            digest=digest,
            made=made,
            public_key=public.public_bytes_raw().hex(),
            signature=signature,
        )

    def vouches_for(self, digest: str) -> bool:
        try:
            key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(self.public_key))
            key.verify(bytes.fromhex(self.signature), _signed_text(digest, self.made))
        except InvalidSignature:
            return False
        return digest == self.digest


class _SigningKey(Message):
    format: Literal["veilvit-signing-key"] = "veilvit-signing-key"
    version: Literal[1] = 1
    ed25519: Hex32 = Field(repr=False)


def signing_key(path: Path) -> Ed25519PrivateKey:
    """The one at `path`, made on first use."""
    if not path.exists():
        write_private(path, _SigningKey(ed25519=secrets.token_hex(32)).model_dump_json().encode())
    stored = read_record(path, _SigningKey, "a signing key", "Restore it from a backup.")
    return Ed25519PrivateKey.from_private_bytes(bytes.fromhex(stored.ed25519))


def _signed_text(digest: str, made: str) -> bytes:
    return f"veilvit-watermark-commitment 1 {digest} {made}".encode()
