"""The secret record, with all that an arbiter needs, and the signed digest that is published."""

import hashlib
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal, Self

import torch
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import Field, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from veilvit_owner.watermark.first_mark import FirstMark
from veilvit_owner.watermark.mark import Mark, is_keyless
from veilvit_owner.watermark.verdict import Tensors
from veilvit_shared.errors import InputError, first_problem
from veilvit_shared.files import read_record, write_private
from veilvit_shared.protocol.messages import Message

Hex32 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
_MAX_BYTES = 64 * 2**20


class Commitment(Message):
    format: Literal["veilvit-watermark-commitment"] = "veilvit-watermark-commitment"
    version: Literal[1] = 1
    digest: Hex32
    made: str = Field(pattern=r"^[0-9T:-]{19}Z$")  # by the signer's own clock
    public_key: Hex32
    signature: str = Field(pattern=r"^[0-9a-f]{128}$")

    @classmethod
    def sign(cls, digest: str, key: Ed25519PrivateKey) -> Self:
        made = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        public = key.public_key().public_bytes_raw()
        signature = key.sign(_signed_text(digest, made))
        return cls(digest=digest, made=made, public_key=public.hex(), signature=signature.hex())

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


def _signing_key(path: Path) -> Ed25519PrivateKey:
    if not path.exists():
        write_private(path, _SigningKey(ed25519=secrets.token_hex(32)).model_dump_json().encode())
    stored = read_record(path, _SigningKey, "a signing key", "Restore it from a backup.")
    return Ed25519PrivateKey.from_private_bytes(bytes.fromhex(stored.ed25519))


def _signed_text(digest: str, made: str) -> bytes:
    return f"veilvit-watermark-commitment 1 {digest} {made}".encode()


class Header(Message):
    format: Literal["veilvit-watermark"] = "veilvit-watermark"
    version: Literal[1, 2] = 2
    backbone: str = Field(max_length=200)
    backbone_hash: Hex32  # of its marked layers
    model_hash: Hex32
    layers: list[str] = Field(min_length=1, max_length=200)
    salt: Hex32


@dataclass(frozen=True)
class Record:
    header: Header
    mark: Mark | FirstMark
    commitment: Commitment

    @classmethod
    def make(cls, mark: Mark, backbone: str, public: Tensors, model: str, key_file: Path) -> Self:
        """For the `model` with this hash. The signing key is made on first use."""
        header = Header(
            backbone=backbone,
            backbone_hash=tensors_hash({layer: public[layer] for layer in mark.probes}),
            model_hash=model,
            layers=list(mark.probes),
            salt=secrets.token_hex(32),
        )
        digest = tensors_hash(mark.tensors(), header.model_dump_json())
        return cls(header, mark, Commitment.sign(digest, _signing_key(key_file)))

    def save(self, path: Path) -> None:
        parts = {"header": self.header, "commitment": self.commitment}
        metadata = {name: part.model_dump_json() for name, part in parts.items()}
        write_private(path, save(self.mark.tensors(), metadata))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Only one that its commitment vouches for."""
        try:
            if path.stat().st_size > _MAX_BYTES:
                raise _not_a_record(path, "it is too large")
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
            header = Header.model_validate_json(metadata["header"])
            commitment = Commitment.model_validate_json(metadata["commitment"])
            kind = FirstMark if header.version == 1 else Mark
            mark = kind.from_tensors(load_file(path), header.layers)
        except (SafetensorError, KeyError, TypeError, RuntimeError):
            raise _not_a_record(path, "it is another kind of file") from None
        except ValidationError as error:
            raise _not_a_record(path, first_problem(error)) from None
        if not commitment.vouches_for(tensors_hash(mark.tensors(), metadata["header"])):
            raise InputError(
                f"{path} is not what its commitment was signed for: it is damaged or was altered.",
                "Get it again from the model's owner or from a backup, or move it away.",
            )
        return cls(header, mark, commitment)

    def check(self, public: Tensors) -> None:
        """That `register` could have made it, for these public weights."""
        layers = {name: public[name] for name in self.header.layers if name in public}
        if self.header.backbone_hash != tensors_hash(layers):
            raise InputError(
                f"The record was not made for the {self.header.backbone} that this machine has.",
                "Put that backbone's earlier revision in the Hugging Face cache.",
            )
        if not (self._has_shapes_for(layers) and self.mark.is_sound):
            raise InputError(
                "The record's keys are malformed.",
                "`watermark register` did not make them: don't trust the record.",
            )

    def _has_shapes_for(self, layers: Tensors) -> bool:
        if len(layers) != len(self.header.layers) or any(t.ndim < 2 for t in layers.values()):
            return False
        tensors, probes = self.mark.tensors(), ("inputs", "readings")
        kinds = {"a": torch.float16, "bits": torch.bool}
        kinds |= dict.fromkeys(probes, torch.float32 if self.header.version == 1 else torch.float16)
        return {name: each.shape for name, each in tensors.items()} == self.mark.shapes(
            layers
        ) and all(
            each.dtype == kinds.get(name.partition("/")[0], torch.float32)
            for name, each in tensors.items()
        )


def model_hash(model: Tensors) -> str:
    """The same whether the model is encrypted or decrypted, and after a rotation."""
    return tensors_hash({name: tensor for name, tensor in model.items() if is_keyless(name)})


def tensors_hash(tensors: Tensors, preamble: str = "") -> str:
    digest = hashlib.sha256(preamble.encode())
    for name, tensor in sorted(tensors.items()):
        kind, shape = str(tensor.dtype).removeprefix("torch."), ",".join(map(str, tensor.shape))
        digest.update(f"\n{name} {kind} {shape}\n".encode())
        digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _not_a_record(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} is not a watermark record that this version reads ({cause}).",
        "Give a file made by `veilvit-owner watermark export`, or upgrade veilvit.",
    )
