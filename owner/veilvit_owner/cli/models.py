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
_TESTED = "Labelled photos. The default is the model's own test or validation photos."
_DECRYPT = "Decrypt them, so that they run without the server."
_COMPARED = "A version to include; repeat it for more. The default is all that are kept."
_PROMOTED = "Any version that is kept. The default is the newest."
_VERSION = "Any version that is kept. The default is the one before."

Tested = Annotated[Path | None, typer.Argument(help=_TESTED)]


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


def evaluate(
    connect: Connect, name: flags.Model, photos: Tested = None, version: flags.Version = None
) -> Output:
    """Measure a model's accuracy on labelled photos, or on their test split.

    Example: veilvit-owner evaluate flowers photos/
    """
    result = connect().evaluate(name, photos, version=version)
    figures, header = (
        result.figures,
        ("Class", "Photos", "Recall", "Precision", "Specificity", "AUC"),
    )
    rows = [
        (label, c.photos, *(each or "-" for each in (c.recall, c.precision, c.specificity, c.auc)))
        for label, c in figures.by_class.items()
    ]
    share = result.unfamiliar_share
    lines = [
        f"Accuracy {figures.accuracy} on {result.images} photos, from version {result.version}."
        + ("" if share is None else f" It found {share:.1%} of them unfamiliar."),
        f"Balanced accuracy {figures.balanced_accuracy}. AUC {figures.auc or 'needs two classes'}. "
        f"Calibration error {figures.calibration_error}.",
        "Brackets hold 95% intervals.",
    ]
    return Output(dataclasses.asdict(result), lines, [Table(header, rows)])


def compare(
    connect: Connect,
    name: flags.Model,
    photos: flags.Photos,
    version: Annotated[list[int] | None, option(_COMPARED, "N", min=1)] = None,
) -> Output:
    """Set a model's versions side by side on labelled photos, class by class.

    Example: veilvit-owner compare flowers photos/
    """
    owner = connect()
    results, served = owner.compare(name, photos, version), owner.status(name).served_version
    titles = (f"Version {r.version}" + " (served)" * (r.version == served) for r in results)
    rows = [
        (label, *(f"{result.accuracy_by_class.get(label, 0):.3f}" for result in results))
        for label in results[0].accuracy_by_class
    ]
    rows.append((f"All {results[0].images} photos", *(f"{r.accuracy:.3f}" for r in results)))
    summary = {"served_version": served, "versions": [dataclasses.asdict(r) for r in results]}
    return Output(summary, (), [Table(("Class", *titles), rows)])


def report(
    connect: Connect,
    name: flags.Model,
    photos: Tested = None,
    out: Annotated[Path | None, option(_REPORT, "FILE")] = None,
    audit: Annotated[bool, option("Whether to include the audit, which takes minutes.")] = True,
    version: flags.Version = None,
) -> Output:
    """Write one HTML page on a model's accuracy, mistakes and privacy.

    Example: veilvit-owner report flowers
    """
    out = out or Path(f"{name}-report.html")
    connect().report(name, out, photos, audit=audit, version=version)
    return Output({"file": str(out)}, f"Saved {out}. It holds plain photos, so keep it private.")


def download(
    connect: Connect,
    name: flags.Model,
    out: flags.OutFile,
    decrypt: Annotated[bool, option(_DECRYPT, None, "--decrypt")] = False,
    version: flags.Version = None,
) -> Output:
    """Save a model's weights, as safetensors.

    Example: veilvit-owner download flowers --decrypt --out flowers.safetensors
    """
    connect().download(name, out, decrypt=decrypt, version=version)
    return Output({"file": str(out), "decrypted": decrypt}, f"Saved {out}.")


def promote(
    connect: Connect,
    name: flags.Model,
    version: Annotated[int | None, option(_PROMOTED, "N", min=1)] = None,
) -> Output:
    """Serve a version that was kept back.

    Example: veilvit-owner promote flowers
    """
    model = connect().promote(name, version)
    return display.model_output(model, f"Version {model.served_version} is served.")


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
    yes: flags.Yes = False,
) -> Output:
    """Remove a model and its photos from the server, and end its invitations.

    Example: veilvit-owner delete flowers
    """
    if not yes and sys.stdin.isatty():
        typer.confirm(printable(f"Delete {name} from the server?"), abort=True, err=True)
    kept = connect().delete(name)
    text = f"Deleted {name}." + (f" Its keys are kept in {kept}." if kept else "")
    return Output({"deleted": name, "keys": kept and str(kept)}, text)
