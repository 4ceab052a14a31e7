"""Commands on a model that is at the server."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated

import typer

from veilvit_owner.cli import display, flags
from veilvit_owner.cli.display import Output, Table
from veilvit_owner.cli.flags import Connect, option
from veilvit_shared.terminal import printable

_REPORT = "The file to write. The default is NAME-report.html."
_REPORT_PHOTOS = "Labelled photos. The default is the model's own test or validation photos."
_DECRYPT = "Decrypt them, so that they run without the server."
_VERSION = "Any version that is kept. The default is the one before."


def list_models(connect: Connect) -> Output:
    """List your models on the server.

    Example: veilvit-owner list --json
    """
    models = connect().models()
    text = () if models else "The server has no models yet."
    return Output(
        [display.summary(model) for model in models], text, [display.models_table(models)]
    )


def status(
    connect: Connect,
    name: Annotated[str | None, typer.Argument(help="A model's name; all if left out.")] = None,
) -> Output:
    """Show a model's versions, and how its training stands.

    Example: veilvit-owner status flowers
    """
    if name is None:
        return list_models(connect)
    model = connect().status(name)
    return Output(
        display.summary(model), (), [display.models_table([model]), *display.history_tables(model)]
    )


def evaluate(connect: Connect, name: flags.Model, photos: flags.Photos) -> Output:
    """Measure a model's accuracy on labelled photos, or on their test split.

    Example: veilvit-owner evaluate flowers photos/
    """
    result = connect().evaluate(name, photos)
    rows = [(label, f"{share:.3f}") for label, share in result.accuracy_by_class.items()]
    text = f"Accuracy {result.accuracy:.3f} on {result.images} photos."
    return Output(dataclasses.asdict(result), text, [Table(("Class", "Accuracy"), rows)])


def report(
    connect: Connect,
    name: flags.Model,
    photos: Annotated[Path | None, typer.Argument(help=_REPORT_PHOTOS)] = None,
    out: Annotated[Path | None, option(_REPORT, "FILE")] = None,
    audit: Annotated[bool, option("Whether to include the audit, which takes minutes.")] = True,
) -> Output:
    """Write one HTML page on a model's accuracy, mistakes and privacy.

    Example: veilvit-owner report flowers
    """
    out = out or Path(f"{name}-report.html")
    connect().report(name, out, photos, audit=audit)
    return Output({"file": str(out)}, f"Saved {out}. It holds plain photos, so keep it private.")


def download(
    connect: Connect,
    name: flags.Model,
    out: flags.OutFile,
    decrypt: Annotated[bool, option(_DECRYPT, None, "--decrypt")] = False,
) -> Output:
    """Save the weights that are served, as safetensors.

    Example: veilvit-owner download flowers --decrypt --out flowers.safetensors
    """
    connect().download(name, out, decrypt=decrypt)
    return Output({"file": str(out), "decrypted": decrypt}, f"Saved {out}.")


def rollback(
    connect: Connect,
    name: flags.Model,
    to: Annotated[int | None, option(_VERSION, "VERSION", min=1, max=2**30)] = None,
) -> Output:
    """Serve another version of a model.

    Example: veilvit-owner rollback flowers --to 1
    """
    model = connect().rollback(name, to)
    return display.model_output(model, f"Version {model.served_version} is served.")


def delete(
    connect: Connect,
    name: flags.Model,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Don't ask first.")] = False,
) -> Output:
    """Remove a model and its photos from the server, and end its invitations.

    Example: veilvit-owner delete flowers
    """
    if not yes and sys.stdin.isatty():
        typer.confirm(printable(f"Delete {name} from the server?"), abort=True, err=True)
    kept = connect().delete(name)
    text = f"Deleted {name}." + (f" Its keys are kept in {kept}." if kept else "")
    return Output({"deleted": name, "keys": kept and str(kept)}, text)
