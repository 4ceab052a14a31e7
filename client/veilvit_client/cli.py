"""The `veilvit-client` command."""

import io
import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from safetensors.numpy import save

from veilvit_client.client import Client, Prediction
from veilvit_client.output import Format, lines
from veilvit_shared.commands import App
from veilvit_shared.errors import InputError, PhotoError
from veilvit_shared.files import refuse_existing, write_private
from veilvit_shared.photos.finding import NOT_A_PHOTO, find_files, is_photo
from veilvit_shared.terminal import abridged, printable

app = App("Query a veilvit model. Photos are encrypted on this machine.")

Photos = Annotated[list[Path], typer.Argument(help="Photos, or folders of them.")]
Invite = Annotated[Path, typer.Option(metavar="FILE", help="The invitation from the owner.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AllowHttp = Annotated[
    bool,
    typer.Option(
        "--allow-http", envvar="VEILVIT_ALLOW_HTTP", help="Allow plain HTTP to another machine."
    ),
]
Timeout = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="Give a query up after so long.")
]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")]
_pem = partial(typer.Option, exists=True, metavar="FILE")
_URL = "The address by which others reach it, for the link and the QR code."
_FILES_FOR_A_BAR = 20


@app.command()
def predict(
    photos: Photos,
    invite: Invite,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many classes to show.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    allow_http: AllowHttp = False,
    timeout: Timeout = None,
) -> None:
    """Classify photos, and print a line for each.

    The exit status is 1 if any photo could not be read, or was refused.

    Example: veilvit-client predict --invite flowers.invite rose.jpg holiday/ --csv > answers.csv
    """
    if as_json and as_csv:
        raise InputError("--json and --csv can't both be printed.", "Choose one.")
    files, unreadable = list(_files(photos)), 0

    def results(client: Client) -> Iterator[tuple[Path, Prediction | PhotoError]]:
        nonlocal unreadable
        for file, result in zip(_tracked(files), client.predict_many(files, top=top), strict=True):
            unreadable += isinstance(result, PhotoError)
            yield file, result

    form: Format = "json" if as_json else "csv" if as_csv else "table"
    if as_csv and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    with Client(invite, allow_http=allow_http, timeout=timeout) as client:
        for line in lines(form, results(client), files, min(top, len(client.invitation.classes))):
            print(line, flush=True)
    if unreadable:
        sys.exit(f"{unreadable} of {len(files)} files could not be read, or were refused.")


@app.command()
def serve(
    invite: Invite,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Port = 8430,
    tls_cert: Annotated[Path | None, _pem(help="The TLS certificate, as PEM.")] = None,
    tls_key: Annotated[Path | None, _pem(help="Its private key.")] = None,
    url: Annotated[str | None, typer.Option(help=_URL)] = None,
    as_json: AsJson = False,
    allow_http: AllowHttp = False,
    timeout: Timeout = None,
) -> None:
    """Run a gateway, which takes plain photos from programs and phones and encrypts them here.

    Example: veilvit-client serve --invite flowers.invite --json
    """
    from veilvit_client.gateway.running import RETRY_SECONDS, Place, run_gateway

    with Client(
        invite, allow_http=allow_http, timeout=timeout, retry_seconds=RETRY_SECONDS
    ) as client:
        run_gateway(client, Place(host, port, tls_cert, tls_key, url), as_json=as_json)


@app.command()
def ui(
    invite: Invite,
    port: Port = 0,
    browser: Annotated[bool, typer.Option(help="Whether to open a browser.")] = True,
    as_json: AsJson = False,
    allow_http: AllowHttp = False,
) -> None:
    """Open a local page that shows each photo beside what was sent, and the answer.

    Example: veilvit-client ui --invite flowers.invite
    """
    from veilvit_client.gateway.running import RETRY_SECONDS, Place, run_gateway

    with Client(invite, allow_http=allow_http, retry_seconds=RETRY_SECONDS) as client:
        run_gateway(client, Place("127.0.0.1", port), as_json=as_json, browser=browser)


@app.command()
def encrypt(
    photos: Photos,
    invite: Invite,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The safetensors file to write.")],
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
        found = list(find_files(path)) if path.is_dir() else []
        files = [file for file in found if is_photo(file.name)] if path.is_dir() else [path]
        others = (file for file in found if not is_photo(file.name))
        for line in abridged([f"Skipped {f}: {NOT_A_PHOTO}" for f in others]):
            print(printable(line), file=sys.stderr)
        if not files:
            raise InputError(f"There are no photos in {path}.", "Check the folder's name.")
        yield from files


def _tracked(files: list[Path]) -> Iterator[Path]:
    """With a progress bar, where there is a terminal and enough to wait for."""
    if len(files) < _FILES_FOR_A_BAR or not sys.stderr.isatty():
        yield from files
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True, soft_wrap=True)
    with Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        yield from bar.track(files, description="Classifying")
