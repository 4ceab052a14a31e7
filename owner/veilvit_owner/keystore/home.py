"""The owner's folder of keys. Keys that go out of use are kept aside, never lost."""

import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import Field

from veilvit_owner.keystore.fingerprints import Fingerprints, packed, unpacked
from veilvit_owner.keystore.locks import locked
from veilvit_owner.keystore.migrations import StoredPlan
from veilvit_owner.keystore.plan import Plan
from veilvit_owner.keystore.records import Keys
from veilvit_shared.errors import InputError
from veilvit_shared.files import read_record, replace_private, write_private
from veilvit_shared.protocol.messages import Message, checked_name

_RESTORE = "Restore it from a backup, or upgrade veilvit if a newer version wrote it."
_KEYS, _PLAN, _FINGERPRINTS = "keys.json", "upload.json", "fingerprints.safetensors"


class _Secret(Message):
    format: Literal["veilvit-secret"] = "veilvit-secret"
    version: Literal[1] = 1
    secret: str = Field(pattern="^[0-9a-f]{64}$", repr=False)


class Home:
    """The keys in the folder `root`, such as ~/.veilvit."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser()

    def folder(self, name: str) -> Path:
        return self.root / "models" / checked_name(name)

    def has(self, name: str) -> bool:
        return self.folder(name).exists()

    @contextmanager
    def changing(self, name: str, tell: Callable[[str], None] | None = None) -> Iterator[None]:
        """Every change to a model is made within this. `tell` hears if it has to wait."""
        with locked(
            self._made("locks") / f"model-{checked_name(name)}.lock", f"model {name!r}", tell
        ):
            # What a killed command left half written may name photos that are to be forgotten.
            for draft in (self._draft(name), *self.folder(name).glob(".veilvit-*")):
                shutil.rmtree(draft, ignore_errors=True)
            yield

    def secret(self, proposed: str | None = None) -> str:
        """The secret that all new models here share. The first call settles it.

        Under a second secret the same photo would get other tints, which a server could average.
        """
        path = self.root / "secret.json"
        with locked(self._made("locks") / "secret.lock", str(path)):
            if not path.exists():
                # A home from before this file has the secret in its oldest keys.
                found = sorted(self.root.glob(f"*/*/{_KEYS}"), key=lambda p: p.stat().st_mtime)
                secret = _read_keys(found[0]).cipher.key.secret if found else proposed
                write_private(path, _json(_Secret(secret=secret or secrets.token_hex(32))))
        return read_record(path, _Secret, "a home's secret", _RESTORE).secret

    def keys(self, name: str) -> Keys:
        if not self.has(name):
            raise InputError(
                f"There are no keys for a model {name!r} in {self.root}.",
                "Check the name and --home. To start a new model, give its PHOTOS.",
            )
        return _read_keys(self.folder(name) / _KEYS)

    def plan(self, name: str) -> Plan:
        keys = self.keys(name)
        return read_record(
            self.folder(name) / _PLAN, StoredPlan, "an upload plan", _RESTORE
        ).upgraded(keys)

    def fingerprints(self, name: str) -> Fingerprints:
        path = self.folder(name) / _FINGERPRINTS
        return unpacked(path.read_bytes(), path) if path.exists() else {}

    def save(self, name: str, keys: Keys, plan: Plan, prints: Fingerprints) -> None:
        """All the files appear at once, or none does."""
        with self.changing(name):
            if self.has(name):
                raise InputError(
                    f"There are already keys for a model {name!r}.", "Choose another name."
                )
            self.secret(keys.cipher.key.secret)
            (draft := self._draft(name)).mkdir(mode=0o700)
            files = {_KEYS: _json(keys), _PLAN: _json(plan), _FINGERPRINTS: packed(prints)}
            for file, content in files.items():
                write_private(draft / file, content)
            draft.rename(self._made("models") / name)

    def replace_plan(self, name: str, plan: Plan) -> None:
        replace_private(self.folder(name) / _PLAN, _json(plan))

    def replace_fingerprints(self, name: str, prints: Fingerprints) -> None:
        replace_private(self.folder(name) / _FINGERPRINTS, packed(prints))

    def replace_keys(self, name: str, keys: Keys) -> None:
        self.secret()  # while the times of the key files still tell it
        if (old := self.keys(name)).key_id != keys.key_id:
            write_private(self._aside(name) / _KEYS, _json(old))
        replace_private(self.folder(name) / _KEYS, _json(keys))
        for path, begun in self._next_keys(name).items():
            if begun.key_id in (keys.key_id, *keys.earlier_key_ids):
                path.unlink()

    def next_keys(self, name: str) -> list[Keys]:
        """Those of rotations that have begun, here or where the keys were exported."""
        return list(self._next_keys(name).values())

    def save_next_keys(self, name: str, keys: Keys) -> None:
        replace_private(self.folder(name) / f"next-keys-{keys.key_id}.json", _json(keys))

    @property
    def signing_key(self) -> Path:
        return self.root / "signing-key.json"

    def watermarks(self, name: str) -> list[Path]:
        """Oldest first. They outlive the model: a theft may come to light long after."""
        found = (self.root / "watermarks" / checked_name(name)).glob("*.watermark")
        return sorted((path for path in found if path.stem.isdecimal()), key=lambda p: int(p.stem))

    def next_watermark(self, name: str) -> Path:
        number = max((int(path.stem) for path in self.watermarks(name)), default=0) + 1
        return self.root / "watermarks" / name / f"{number}.watermark"

    def retire(self, name: str) -> Path:
        """Free a name. Only its keys are kept aside, since a downloaded model may need them."""
        aside = self.folder(name).replace(self._aside(name))
        self.clear_retired(name)
        return aside

    def clear_retired(self, name: str) -> None:
        """Of all that names or shows a photo."""
        for folder in self.root.glob("retired/*"):
            if re.fullmatch(rf"{re.escape(name)}-\w{{8}}", folder.name):
                for file in (_PLAN, _FINGERPRINTS):
                    (folder / file).unlink(missing_ok=True)

    def _next_keys(self, name: str) -> dict[Path, Keys]:
        return {
            path: _read_keys(path) for path in sorted(self.folder(name).glob("next-keys*.json"))
        }

    def _made(self, folder: str) -> Path:
        for path in (self.root, self.root / folder):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        return path

    def _draft(self, name: str) -> Path:
        return self.root / f".draft-{name}"

    def _aside(self, name: str) -> Path:
        return Path(tempfile.mkdtemp(dir=self._made("retired"), prefix=f"{name}-"))


def commitment_of(record: Path) -> Path:
    """The file beside a watermark's record."""
    return record.with_suffix(".commitment.json")


def _read_keys(path: Path) -> Keys:
    return read_record(path, Keys, "a key file", _RESTORE)


def _json(record: Message) -> bytes:
    return record.model_dump_json().encode()
