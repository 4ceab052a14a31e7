"""Checking a suspect's file against a record. It needs no server, key or photo."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from veilvit_owner.watermark.record import Commitment, Record, model_hash
from veilvit_owner.watermark.verdict import Verdict
from veilvit_owner.workflow.pretrained import find_backbone, public_weights
from veilvit_shared.errors import InputError
from veilvit_shared.files import read_record
from veilvit_shared.nn.network import Weights

MAX_SUSPECT_BYTES = 8 * 2**30
MAX_TENSORS = 10_000


@dataclass(frozen=True)
class Verification:
    verdict: Verdict
    identical: bool  # but for its key and its head
    record: Path
    commitment: Commitment

    def summary(self) -> dict[str, Any]:
        about = {"record": str(self.record), "commitment": self.commitment.model_dump()}
        return self.verdict._asdict() | {"identical": self.identical} | about


def verify(
    records: Iterable[str | Path], model_file: str | Path, commitment: str | Path | None = None
) -> Verification:
    """Compare `model_file` with the closest of `records`, or the one that `commitment` is for.

    A record that is damaged, or a model that can't be compared, raises InputError.
    """
    loaded = {Path(path): Record.load(Path(path)) for path in records}
    if commitment is not None:
        hint = "Give the commitment that was published for this record."
        published = read_record(Path(commitment), Commitment, "a commitment", hint)
        loaded = {path: each for path, each in loaded.items() if each.commitment == published}
        if not loaded:
            raise InputError(f"{commitment} is a commitment to another record.", hint)
    suspect = _read_suspect(Path(model_file))
    hashed, found = model_hash(suspect), []
    backbones = {record.header.backbone for record in loaded.values()}
    publics = {name: public_weights(find_backbone(name), weight_init="skip") for name in backbones}
    for path, record in loaded.items():
        public = publics[record.header.backbone]
        record.check(public)
        verdict = record.mark.compare(suspect, public)
        found.append(
            Verification(verdict, hashed == record.header.model_hash, path, record.commitment)
        )
    return max(found, key=lambda each: (each.verdict.match, each.verdict.likeness))


def _read_suspect(path: Path) -> Weights:
    def refusal(cause: str) -> InputError:
        hint = "Give the model as one safetensors file. Pickles, such as .pt, are never opened."
        return InputError(f"{path} can't be compared: {cause}.", hint)

    if not path.is_file():
        raise refusal("it is not a file")
    if path.stat().st_size > MAX_SUSPECT_BYTES:
        raise refusal(f"it is larger than {MAX_SUSPECT_BYTES // 2**30} GiB")
    try:
        tensors = load_file(path)
        if len(tensors) > MAX_TENSORS:
            raise refusal(f"it has more than {MAX_TENSORS:,} tensors")
        for name, tensor in tensors.items():
            parts = tensor.flatten().split(2**24)
            if tensor.is_complex() or not all(part.float().isfinite().all() for part in parts):
                raise refusal(f"tensor {name[:100]!r} has values that are not finite real numbers")
    except (SafetensorError, KeyError, TypeError, RuntimeError):
        raise refusal("it is not a safetensors file of plain numbers") from None
    return tensors
