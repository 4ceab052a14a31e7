"""Files that hold secrets or results: private, and either whole or absent."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from veilvit_shared.errors import InputError, first_problem

MAX_RECORD_BYTES = 512 * 2**20

Record = TypeVar("Record", bound=BaseModel)


def refuse_existing(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} already exists.", "Choose another path, or remove it first.")


@contextmanager
def new_private_file(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yield a draft, mode 0600, that becomes `path` if the block ends well."""
    if not replace:
        refuse_existing(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".veilvit-") as folder:
        draft = Path(folder, "draft")
        yield draft
        draft.chmod(0o600)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if not replace:
            refuse_existing(path)
        draft.replace(path)


def write_private(path: Path, content: bytes) -> None:
    with new_private_file(path) as draft:
        draft.write_bytes(content)


def replace_private(path: Path, content: bytes) -> None:
    with new_private_file(path, replace=True) as draft:
        draft.write_bytes(content)


def read_record(path: Path, kind: type[Record], what: str, hint: str) -> Record:
    """Read a JSON file as `kind`. `what` and `hint` word the error."""
    try:
        if path.stat().st_size > MAX_RECORD_BYTES:
            raise InputError(f"{path} is too large to be {what}.", hint)
        return kind.model_validate_json(path.read_text(encoding="utf-8-sig", errors="replace"))
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.", hint) from None
    except ValidationError as error:
        raise InputError(f"{path} is not {what} ({first_problem(error)}).", hint) from None
