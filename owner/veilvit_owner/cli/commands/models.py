"""Commands on a model that is at the server."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from veilvit_owner.cli import flags
from veilvit_owner.cli.display import (
    print_models,
    print_status,
    print_table,
    say,
    show_model,
    summary,
)
from veilvit_owner.cli.flags import AsJson, Connect
from veilvit_shared.terminal import printable


def list_models(connect: Connect, as_json: AsJson = False) -> None:
    """List your models on the server.

    Example: veilvit-owner list --json
    """
    with connect() as owner:
        models = owner.models()
    if models and not as_json:
        print_models(models)
    else:
        say(as_json, [summary(model) for model in models], "The server has no models yet.")


def status(
    connect: Connect,
    name: Annotated[str | None, typer.Argument(help="A model's name; all if left out.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a model's versions, and how its training stands.

    Example: veilvit-owner status flowers
    """
    if name is None:
        return list_models(connect, as_json)
    with connect() as owner:
        model = owner.status(name)
    if as_json:
        print(json.dumps(summary(model)))
    else:
        print_status(model)


def evaluate(
    connect: Connect, name: flags.Model, photos: flags.Photos, as_json: AsJson = False
) -> None:
    """Measure a served model's accuracy. Of photos with splits, it takes the test split.

    Example: veilvit-owner evaluate flowers photos/
    """
    with connect() as owner:
        result = owner.evaluate(name, photos)
    if not as_json:
        rows = ((label, f"{share:.3f}") for label, share in result.accuracy_by_class.items())
        print_table(("Class", "Accuracy"), rows)
    text = f"Accuracy {result.accuracy:.3f} on {result.images} photos."
    say(as_json, dataclasses.asdict(result), text)


def report(
    connect: Connect,
    name: flags.Model,
    photos: Annotated[
        Path | None, typer.Argument(help="Labelled photos.", show_default="the model's own")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The file to write.", show_default="NAME-report.html")
    ] = None,
    audit: Annotated[bool, typer.Option(help="Include the audit, which takes minutes.")] = True,
    as_json: AsJson = False,
) -> None:
    """Write one HTML page: training curves, accuracy by class, mistakes and the privacy audit.

    Example: veilvit-owner report flowers
    """
    out = out or Path(f"{name}-report.html")
    with connect() as owner:
        owner.report(name, out, photos, audit=audit)
    say(as_json, {"file": str(out)}, f"Saved {out}. It holds plain photos, so keep it private.")


def download(
    connect: Connect,
    name: flags.Model,
    out: Annotated[Path, typer.Option(help="The safetensors file to write.")],
    decrypt: Annotated[bool, typer.Option("--decrypt", help="Make it plain timm weights.")] = False,
    as_json: AsJson = False,
) -> None:
    """Save the weights that are served.

    Example: veilvit-owner download flowers --decrypt --out flowers.safetensors
    """
    with connect() as owner:
        owner.download(name, out, decrypt=decrypt)
    say(as_json, {"file": str(out), "decrypted": decrypt}, f"Saved {out}.")


def rollback(
    connect: Connect,
    name: flags.Model,
    to: Annotated[
        int | None,
        typer.Option(min=1, max=2**30, help="Any kept version.", show_default="the one before"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Serve another version of a model.

    Example: veilvit-owner rollback flowers --to 1
    """
    with connect() as owner:
        model = owner.rollback(name, to)
    show_model(model, as_json, f"Version {model.served_version} is served.")


def delete(
    connect: Connect,
    name: flags.Model,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Don't ask first.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove a model and its photos from the server, and end its invitations.

    Example: veilvit-owner delete flowers
    """
    if not yes and sys.stdin.isatty():
        typer.confirm(printable(f"Delete {name} from the server?"), abort=True, err=True)
    with connect() as owner:
        kept = owner.delete(name)
    text = f"Deleted {name}." + (f" Its keys are kept in {kept}." if kept else "")
    say(as_json, {"deleted": name, "keys": kept and str(kept)}, text)
