"""A model's keys and upload plan under a passphrase, to carry to another machine."""

import secrets
import unicodedata
from pathlib import Path
from typing import Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from pydantic import ConfigDict, Field, ValidationError

from veilvit_owner.keystore.home import Home
from veilvit_owner.keystore.records import Keys, Plan
from veilvit_shared.errors import InputError
from veilvit_shared.files import read_record, write_private
from veilvit_shared.protocol.messages import Message, ModelName

SHORTEST_PASSPHRASE = 8


class _Sealed(Message):
    """Version 1 is scrypt (N = 2^17, r = 8, p = 1) and AES-256-GCM."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    format: Literal["veilvit-key-bundle"] = "veilvit-key-bundle"
    version: Literal[1] = 1
    salt: bytes = Field(min_length=16, max_length=16)
    nonce: bytes = Field(min_length=12, max_length=12)
    ciphertext: bytes


class _Contents(Message):
    name: ModelName
    keys: Keys
    plan: Plan


def export_keys(home: Home, name: str, out: str | Path, passphrase: str) -> None:
    """Save model `name` of `home` to a new file `out` under `passphrase`, or raise InputError."""
    contents = _Contents(name=name, keys=home.keys(name), plan=home.plan(name))
    if len(passphrase) < SHORTEST_PASSPHRASE:
        raise InputError(
            "The passphrase is too short.", f"Use {SHORTEST_PASSPHRASE} characters or more."
        )
    salt, nonce = secrets.token_bytes(16), secrets.token_bytes(12)
    ciphertext = _cipher(passphrase, salt).encrypt(nonce, contents.model_dump_json().encode(), None)
    sealed = _Sealed(salt=salt, nonce=nonce, ciphertext=ciphertext)
    write_private(Path(out), sealed.model_dump_json().encode())


def import_keys(home: Home, bundle: str | Path, passphrase: str) -> str:
    """Bring `bundle` into `home`, and return its model's name.

    A wrong `passphrase`, or other keys under that name, raise InputError.
    """
    hint = "Give a file made by `veilvit-owner export-keys`."
    sealed = read_record(Path(bundle), _Sealed, "a key bundle that this version reads", hint)
    try:
        plain = _cipher(passphrase, sealed.salt).decrypt(sealed.nonce, sealed.ciphertext, None)
        contents = _Contents.model_validate_json(plain)
    except InvalidTag:
        raise InputError(
            f"The passphrase is wrong, or {bundle} is damaged.", "Try again."
        ) from None
    except ValidationError:
        raise InputError(f"{bundle} is from a newer veilvit.", "Upgrade veilvit.") from None
    if not home.has(contents.name):
        home.save(contents.name, contents.keys, contents.plan)
    elif home.keys(contents.name) != contents.keys:
        raise InputError(
            f"There are already other keys for a model {contents.name!r}.",
            f"Move {home.folder(contents.name)} away, or import into another --home.",
        )
    elif len(contents.plan.photos) > len(home.plan(contents.name).photos):
        home.replace_plan(contents.name, contents.plan)
    return contents.name


def _cipher(passphrase: str, salt: bytes) -> AESGCM:
    # Systems differ in how they compose accents.
    typed = unicodedata.normalize("NFKC", passphrase).encode(errors="surrogateescape")
    return AESGCM(Scrypt(salt, length=32, n=2**17, r=8, p=1).derive(typed))
