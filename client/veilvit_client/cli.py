"""The `veilvit-client` command."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from safetensors.numpy import save

from veilvit_client.client import Client, Prediction
from veilvit_shared.errors import InputError, PhotoError
from veilvit_shared.files import refuse_existing, write_private
from veilvit_shared.photos import find_photos
from veilvit_shared.terminal import printable

app = typer.Typer(
    help="Query a veilvit model. Photos are encrypted on this machine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Photos = Annotated[list[Path], typer.Argument(help="Photos, or folders of them.")]
Invite = Annotated[Path, typer.Option(help="The file from `veilvit-owner invite`.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def predict(
    photos: Photos,
    invite: Invite,
    top: Annotated[int, typer.Option(min=1, help="How many classes to show.")] = 3,
    as_json: AsJson = False,
    allow_http: Annotated[
        bool,
        typer.Option(
            "--allow-http", envvar="VEILVIT_ALLOW_HTTP", help="Allow plain HTTP beyond loopback."
        ),
    ] = False,
) -> None:
    """Classify photos, a line each. The exit status is 1 if any could not be read.

    Example: veilvit-client predict --invite flowers.invite rose.jpg holiday/
    """
    files = list(_files(photos))
    width = max(len(printable(str(file))) for file in files)
    unreadable = False
    with Client(invite, allow_http=allow_http) as client:
        for file, result in zip(files, client.predict_many(files, top=top), strict=True):
            unreadable |= isinstance(result, PhotoError)
            print(_json_line(file, result) if as_json else _row(file, width, result), flush=True)
    raise typer.Exit(int(unreadable))


@app.command()
def encrypt(
    photos: Photos,
    invite: Invite,
    out: Annotated[Path, typer.Option(help="The safetensors file to write.")],
    as_json: AsJson = False,
) -> None:
    """Save what would be sent, as the tensor "tiles". Nothing is sent.

    Example: veilvit-client encrypt --invite flowers.invite rose.jpg --out rose.safetensors
    """
    refuse_existing(out)
    encrypted = []
    with Client(invite, allow_http=True) as client:
        for file in _files(photos):
            try:
                encrypted.append(client.encrypt(file))
            except PhotoError as error:
                raise PhotoError(f"{file}: {error.message}", error.hint) from None
    tiles = np.stack(encrypted)
    write_private(out, save({"tiles": tiles}, {"key_id": client.invitation.key_id}))
    if as_json:
        print(json.dumps({"file": str(out), "shape": tiles.shape}))
    else:
        print(printable(f"Saved tiles of shape {tiles.shape} to {out}"))


def _files(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        files = list(find_photos(path)) if path.is_dir() else [path]
        if not files:
            raise InputError(f"There are no photos in {path}.", "Check the folder's name.")
        yield from files


def _json_line(file: Path, result: Prediction | PhotoError) -> str:
    if isinstance(result, PhotoError):
        return json.dumps({"file": str(file), "error": str(result)})
    return json.dumps({"file": str(file), **dataclasses.asdict(result)})


def _row(file: Path, width: int, result: Prediction | PhotoError) -> str:
    if isinstance(result, PhotoError):
        answer = f"error: {result}"
    else:
        answer = "  ".join(f"{score.label} {score.confidence:.1%}" for score in result.top)
    return f"{printable(str(file)):{width}}  {printable(answer)}"
