"""The owner's folder of keys. Keys that go out of use are kept aside, never lost."""

import tempfile
from pathlib import Path

from veilvit_owner.keystore.records import Keys, Plan
from veilvit_shared.errors import InputError
from veilvit_shared.files import read_record, replace_private, write_private
from veilvit_shared.protocol.messages import checked_name

_RESTORE = "Restore it from a backup, or upgrade veilvit if a newer version wrote it."


class Home:
    """The keys in the folder `root`, such as ~/.veilvit."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser()

    def folder(self, name: str) -> Path:
        return self.root / "models" / checked_name(name)

    def has(self, name: str) -> bool:
        return self.folder(name).exists()

    def secret(self) -> str | None:
        """The secret that all models here share, once there is one.

        Under a second secret the same photo would get other tints, which a server could average.
        """
        first = min(self.root.glob("*/*/keys.json"), key=lambda p: p.stat().st_mtime, default=None)
        return _read_keys(first).cipher.key.secret if first else None

    def keys(self, name: str) -> Keys:
        if not self.has(name):
            raise InputError(
                f"There are no keys for a model {name!r} in {self.root}.",
                "Check the name and --home. To start a new model, give its PHOTOS.",
            )
        return _read_keys(self.folder(name) / "keys.json")

    def plan(self, name: str) -> Plan:
        return read_record(self.folder(name) / "upload.json", Plan, "an upload plan", _RESTORE)

    def save(self, name: str, keys: Keys, plan: Plan) -> None:
        """Both files appear at once, or neither does."""
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder(name).parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.root, prefix=".draft-") as scratch:
            draft = Path(scratch, name)
            draft.mkdir(mode=0o700)
            write_private(draft / "keys.json", keys.model_dump_json().encode())
            write_private(draft / "upload.json", plan.model_dump_json().encode())
            try:
                draft.rename(self.folder(name))  # fails if a folder with files is there
            except OSError:
                if not self.has(name):
                    raise
                raise InputError(
                    f"There are already keys for a model {name!r}.", "Choose another name."
                ) from None

    def replace_plan(self, name: str, plan: Plan) -> None:
        replace_private(self.folder(name) / "upload.json", plan.model_dump_json().encode())

    def next_keys(self, name: str) -> Keys | None:
        """Those of a rotation that has begun."""
        path = self.folder(name) / "next-keys.json"
        return _read_keys(path) if path.exists() else None

    def save_next_keys(self, name: str, keys: Keys) -> Keys:
        write_private(self.folder(name) / "next-keys.json", keys.model_dump_json().encode())
        return keys

    def adopt_next_keys(self, name: str) -> None:
        current = self.folder(name) / "keys.json"
        write_private(self._aside(name) / "keys.json", current.read_bytes())
        current.with_name("next-keys.json").replace(current)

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
        """Free a name. Its keys are kept aside, since a downloaded model may still need them."""
        return self.folder(name).replace(self._aside(name))

    def _aside(self, name: str) -> Path:
        retired = self.root / "retired"
        retired.mkdir(mode=0o700, exist_ok=True)
        return Path(tempfile.mkdtemp(dir=retired, prefix=f"{name}-"))


def _read_keys(path: Path) -> Keys:
    return read_record(path, Keys, "a key file", _RESTORE)
