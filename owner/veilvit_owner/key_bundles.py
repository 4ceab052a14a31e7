"""All that a home has of a model, under a passphrase, to carry to another machine."""

import secrets
import unicodedata
from pathlib import Path
from typing import Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from pydantic import ConfigDict, Field, ValidationError

from veilvit_owner.data.photo_files import digest
from veilvit_owner.keystore.fingerprints import only_of, packed, unpacked
from veilvit_owner.keystore.home import Home, commitment_of
from veilvit_owner.keystore.migrations import StoredPlan
from veilvit_owner.keystore.plan import Plan
from veilvit_owner.keystore.records import Keys
from veilvit_shared.errors import InputError
from veilvit_shared.files import read_record, replace_private, write_private
from veilvit_shared.protocol.messages import Message, ModelName

SHORTEST_PASSPHRASE = 8


class _WithBytes(Message):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class _Sealed(_WithBytes):
    """Both versions are scrypt (N = 2^17, r = 8, p = 1) and AES-256-GCM."""

    format: Literal["veilvit-key-bundle"] = "veilvit-key-bundle"
    version: Literal[1, 2] = 2
    salt: bytes = Field(min_length=16, max_length=16)
    nonce: bytes = Field(min_length=12, max_length=12)
    ciphertext: bytes


class _Watermark(_WithBytes):
    record: bytes
    commitment: bytes | None


class _Contents(_WithBytes):
    name: ModelName
    keys: Keys
    plan: StoredPlan
    next_keys: tuple[Keys, ...] = ()  # the server may have taken one, unknown to the home
    fingerprints: bytes | None = None
    watermarks: tuple[_Watermark, ...] = ()
    signing_key: bytes | None = None


def export_keys(home: Home, name: str, out: str | Path, passphrase: str) -> None:
    """Save model `name` of `home` to a new file `out` under `passphrase`, or raise InputError."""
    with home.changing(name):
        contents = _Contents(
            name=name,
            keys=home.keys(name),
            plan=StoredPlan(home.plan(name)),
            next_keys=home.next_keys(name),
            fingerprints=packed(home.fingerprints(name)),
            watermarks=[
                _Watermark(record=path.read_bytes(), commitment=_read(commitment_of(path)))
                for path in home.watermarks(name)
            ],
            signing_key=_read(home.signing_key),
        )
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

    Where the home has that model already, the later state wins. A wrong `passphrase`, or another
    model's keys under that name, raise InputError.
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
    with home.changing(contents.name):
        _import_model(home, contents, bundle)
        _import_watermarks(home, contents)
    return contents.name


def _import_model(home: Home, contents: _Contents, bundle: object) -> None:
    name, keys, plan = contents.name, contents.keys, contents.plan.upgraded(contents.keys)
    prints = unpacked(contents.fingerprints, bundle) if contents.fingerprints else {}
    if not home.has(name):
        home.save(name, keys, plan, prints)
    elif not _lineage(own := home.keys(name)) & _lineage(keys):
        raise InputError(
            f"There are already other keys for a model {name!r}.",
            f"Move {home.folder(name)} away, or import into another --home.",
        )
    else:
        own_plan = home.plan(name)
        is_later = _age(keys, plan) > _age(own, own_plan)
        plan = plan.merged(own_plan) if is_later else own_plan.merged(plan)
        prints |= home.fingerprints(name)
        if is_later:
            home.replace_keys(name, keys)
        home.replace_fingerprints(name, only_of(prints, plan.photos))
        home.replace_plan(name, plan)
    for begun in contents.next_keys:
        if begun.key_id not in _lineage(home.keys(name)):
            home.save_next_keys(name, begun)


def _import_watermarks(home: Home, contents: _Contents) -> None:
    known = {path.read_bytes() for path in home.watermarks(contents.name)}
    for watermark in contents.watermarks:
        if watermark.record not in known:
            write_private(path := home.next_watermark(contents.name), watermark.record)
            if watermark.commitment:
                replace_private(commitment_of(path), watermark.commitment)
    if (key := contents.signing_key) and not home.signing_key.exists():
        write_private(home.signing_key, key)
    elif key and key != _read(home.signing_key):  # it may be needed to claim those records
        replace_private(home.signing_key.with_stem(f"signing-key-{digest(key)[:8]}"), key)


def _age(keys: Keys, plan: Plan) -> tuple[int, int, int]:
    """Plans of version 1 are all at revision 0, and could only grow."""
    return len(keys.earlier_key_ids), plan.revision, 0 if plan.revision else len(plan.photos)


def _lineage(keys: Keys) -> set[str]:
    return {keys.key_id, *keys.earlier_key_ids}


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _cipher(passphrase: str, salt: bytes) -> AESGCM:
    # Systems differ in how they compose accents.
    typed = unicodedata.normalize("NFKC", passphrase).encode(errors="surrogateescape")
    return AESGCM(Scrypt(salt, length=32, n=2**17, r=8, p=1).derive(typed))
