"""Commands that register a model as yours, and check a suspect."""

import re
from pathlib import Path
from typing import Annotated

import typer

from veilvit_owner.cli import flags
from veilvit_owner.cli.display import Output
from veilvit_owner.cli.flags import Connect, option
from veilvit_owner.keystore.home import Home
from veilvit_shared.errors import InputError
from veilvit_shared.files import write_private
from veilvit_shared.protocol.messages import NAME_PATTERN

_COMMITMENT = "The published commitment, which the record must fit."
_NUMBER = "Which of the model's records. The default is the last."


def register(
    connect: Connect,
    name: flags.Model,
    photos: Annotated[Path | None, typer.Argument(hidden=True)] = None,
) -> Output:
    """Make a secret record that recognises the served model, and a commitment to publish.

    Example: veilvit-owner watermark register flowers
    """
    owner = connect()
    record, public_file, commitment = owner.register_watermark(name, photos)
    text = (
        f"The record is {record}: keep it secret, and back it up with {owner.home.signing_key}. "
        f"Publish or timestamp {public_file} now. Anyone who holds the model can register it, so "
        "only an early date speaks for you."
    )
    files = {"record": str(record), "commitment_file": str(public_file)}
    return Output({**files, "commitment": commitment.model_dump()}, text)


def verify(
    home: Home,
    name: Annotated[str, typer.Argument(help="The model's name, or an exported record.")],
    model_file: Annotated[Path, typer.Argument(help="The suspect model, as safetensors.")],
    commitment: Annotated[Path | None, option(_COMMITMENT, "FILE")] = None,
) -> Output:
    """Tell whether a model descends from yours. It needs no server.

    Example: veilvit-owner watermark verify flowers suspect.safetensors

    Example: veilvit-owner watermark verify a.watermark b.safetensors --commitment c.json
    """
    is_name = re.fullmatch(NAME_PATTERN, name) and (
        home.watermarks(name) or not Path(name).is_file()
    )
    records = _records(home, name) if is_name else [Path(name)]
    from veilvit_owner.watermark.verification import verify

    found = verify(records, model_file, commitment)
    verdict, signed = found.verdict, found.commitment
    text = (
        f"{'Match' if verdict.match else 'No match'}: the bit error rate is "
        f"{verdict.bit_error_rate:.3f} (under 0.1 is a match, and 0.5 is chance). "
        f"{verdict.layers_found} of the {verdict.layers} marked layers were found in the suspect. "
        f"{found.record} fits commitment {signed.digest}, signed by {signed.public_key}. "
        "When that was published is for you to check."
    )
    return Output(found.summary(), text)


def export(
    home: Home,
    name: flags.Model,
    out: flags.OutFile,
    number: Annotated[int | None, option(_NUMBER, "N", min=1)] = None,
) -> Output:
    """Copy a record for an arbiter. It holds no image key, photo or class name.

    Example: veilvit-owner watermark export flowers --out flowers.watermark
    """
    records = {int(path.stem): path for path in _records(home, name)}
    if number is not None and number not in records:
        raise InputError(f"{name} has no record {number}.", f"Choose one of {list(records)}.")
    write_private(out, records[number or max(records)].read_bytes())
    return Output({"file": str(out)}, f"Saved {out}. Give it only to someone you trust to judge.")


COMMANDS = (register, verify, export)


def _records(home: Home, name: str) -> list[Path]:
    if not (records := home.watermarks(name)):
        raise InputError(
            f"No watermark is registered for a model {name!r}.",
            f"Check --home, or run `veilvit-owner watermark register {name}`.",
        )
    return records
