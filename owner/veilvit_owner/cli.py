"""The `veilvit-owner` command."""

import dataclasses
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from veilvit_owner import flags
from veilvit_owner.display import TerminalReporter, print_models, print_status, print_table
from veilvit_owner.owner import Owner
from veilvit_shared.messages import ModelInfo
from veilvit_shared.terminal import printable

app = typer.Typer(
    help="Have an untrusted server fine-tune and serve an image classifier.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def train(
    name: flags.Name,
    photos: flags.MaybePhotos = None,
    backbone: flags.Backbone = None,
    epochs: flags.Epochs = None,
    scheme: flags.Scheme = None,
    fixed_blocks: flags.FixedBlocks = None,
    fixed_pixels: flags.FixedPixels = None,
    keep_near_duplicates: flags.KeepNearDuplicates = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return once it is queued.")] = False,
    server: flags.Server = None,
    token: flags.Token = None,
    home: flags.Home = None,
    allow_http: flags.AllowHttp = None,
    as_json: flags.AsJson = False,
) -> None:
    """Go from photos to a served model. Without PHOTOS, pick a model up where it was left.

    Example: veilvit-owner train photos/ --name flowers
    """
    options = flags.options(
        scheme=scheme,
        backbone=backbone,
        fixed_blocks=fixed_blocks,
        fixed_pixels=fixed_pixels,
        keep_near_duplicates=keep_near_duplicates,
    )
    with _owner(server, token, home, allow_http, resumable=name) as owner:
        model = owner.train(photos, name=name, options=options, epochs=epochs, detach=detach)
    if model.state == "succeeded":
        _show(model, as_json, f"Next: veilvit-owner invite {name} --out {name}.invite")
    else:
        _show(model, as_json, f"Follow it with: veilvit-owner train --name {name}")


@app.command()
def upload(
    photos: flags.Photos,
    name: flags.Name,
    backbone: flags.Backbone = None,
    epochs: flags.Epochs = None,
    scheme: flags.Scheme = None,
    fixed_blocks: flags.FixedBlocks = None,
    fixed_pixels: flags.FixedPixels = None,
    keep_near_duplicates: flags.KeepNearDuplicates = None,
    server: flags.Server = None,
    token: flags.Token = None,
    home: flags.Home = None,
    allow_http: flags.AllowHttp = None,
    as_json: flags.AsJson = False,
) -> None:
    """The first half of train: make keys, encrypt and upload."""
    options = flags.options(
        scheme=scheme,
        backbone=backbone,
        fixed_blocks=fixed_blocks,
        fixed_pixels=fixed_pixels,
        keep_near_duplicates=keep_near_duplicates,
    )
    with _owner(server, token, home, allow_http, resumable=name) as owner:
        model = owner.upload(photos, name=name, options=options, epochs=epochs)
    _show(model, as_json, f"Next: veilvit-owner train --name {name}")


@app.command()
def invite(
    name: flags.Model,
    out: Annotated[Path, typer.Option(help="The invitation file to write.")],
    server_url: Annotated[
        str | None, typer.Option(help="The server's address, as the client reaches it.")
    ] = None,
    server: flags.Server = None,
    token: flags.Token = None,
    home: flags.Home = None,
    allow_http: flags.AllowHttp = None,
    as_json: flags.AsJson = False,
) -> None:
    """Write a file that lets a client query a model."""
    with _owner(server, token, home, allow_http) as owner:
        address = owner.invite(name, out, server_url=server_url).server
    text = (
        f"Saved {out}, for a client that reaches the server at {address} (--server-url changes "
        "that). It holds the image key: hand it over privately, never through the server."
    )
    _say(as_json, {"file": str(out), "server": address}, text)


@app.command()
def evaluate(
    name: flags.Model,
    photos: flags.Photos,
    server: flags.Server = None,
    token: flags.Token = None,
    home: flags.Home = None,
    allow_http: flags.AllowHttp = None,
    as_json: flags.AsJson = False,
) -> None:
    """Measure a served model's accuracy. Of a folder with splits, it takes the test split."""
    with _owner(server, token, home, allow_http) as owner:
        result = owner.evaluate(name, photos)
    if not as_json:
        rows = ((label, f"{share:.3f}") for label, share in result.accuracy_by_class.items())
        print_table(("Class", "Accuracy"), rows)
    summary = f"Accuracy {result.accuracy:.3f} on {result.images} photos."
    _say(as_json, dataclasses.asdict(result), summary)


@app.command()
def download(
    name: flags.Model,
    out: Annotated[Path, typer.Option(help="The safetensors file to write.")],
    decrypt: Annotated[bool, typer.Option("--decrypt", help="Make it plain timm weights.")] = False,
    server: flags.Server = None,
    token: flags.Token = None,
    home: flags.Home = None,
    allow_http: flags.AllowHttp = None,
    as_json: flags.AsJson = False,
) -> None:
    """Save a trained model's weights."""
    with _owner(server, token, home, allow_http) as owner:
        owner.download(name, out, decrypt=decrypt)
    _say(as_json, {"file": str(out), "decrypted": decrypt}, f"Saved {out}.")


@app.command()
def status(
    name: Annotated[str | None, typer.Argument(help="A model's name; all if left out.")] = None,
    server: flags.Server = None,
    token: flags.Token = None,
    home: flags.Home = None,
    allow_http: flags.AllowHttp = None,
    as_json: flags.AsJson = False,
) -> None:
    """Show how a model's training stands."""
    if name is None:
        return list_models(server, token, home, allow_http, as_json)
    with _owner(server, token, home, allow_http) as owner:
        model = owner.status(name)
    if as_json:
        print(json.dumps(_summary(model)))
    else:
        print_status(model)


@app.command("list")
def list_models(
    server: flags.Server = None,
    token: flags.Token = None,
    home: flags.Home = None,
    allow_http: flags.AllowHttp = None,
    as_json: flags.AsJson = False,
) -> None:
    """List your models on the server."""
    with _owner(server, token, home, allow_http) as owner:
        models = owner.models()
    if models and not as_json:
        print_models(models)
    else:
        _say(as_json, [_summary(model) for model in models], "The server has no models yet.")


@app.command()
def cancel(
    name: flags.Model,
    server: flags.Server = None,
    token: flags.Token = None,
    home: flags.Home = None,
    allow_http: flags.AllowHttp = None,
    as_json: flags.AsJson = False,
) -> None:
    """Stop a model's training. Its upload stays, and so does what is already served."""
    with _owner(server, token, home, allow_http) as owner:
        model = owner.cancel(name)
    _show(model, as_json, f"Start again with: veilvit-owner train --name {name}")


@app.command()
def delete(
    name: flags.Model,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Don't ask first.")] = False,
    server: flags.Server = None,
    token: flags.Token = None,
    home: flags.Home = None,
    allow_http: flags.AllowHttp = None,
    as_json: flags.AsJson = False,
) -> None:
    """Remove a model and its photos from the server, and end its invitations."""
    if not yes and sys.stdin.isatty():
        typer.confirm(printable(f"Delete {name} from the server?"), abort=True, err=True)
    with _owner(server, token, home, allow_http) as owner:
        kept = owner.delete(name)
    text = f"Deleted {name}." + (f" Its keys are kept in {kept}." if kept else "")
    _say(as_json, {"deleted": name, "keys": kept and str(kept)}, text)


@app.command()
def audit(
    photos: flags.Photos,
    scheme: flags.Scheme = None,
    backbone: flags.Backbone = None,
    fixed_blocks: flags.FixedBlocks = None,
    fixed_pixels: flags.FixedPixels = None,
    keep_near_duplicates: flags.KeepNearDuplicates = None,
    full: Annotated[bool, typer.Option("--full", help="Attack more photos, for longer.")] = False,
    out: Annotated[Path, typer.Option(help="Folder for the report.")] = Path("veilvit-audit"),
    as_json: flags.AsJson = False,
) -> None:
    """See what a determined server would get from your photos. Nothing is uploaded.

    Example: veilvit-owner audit photos/ --scheme paper
    """
    options = flags.options(
        scheme=scheme,
        backbone=backbone,
        fixed_blocks=fixed_blocks,
        fixed_pixels=fixed_pixels,
        keep_near_duplicates=keep_near_duplicates,
    )
    from veilvit_owner.audit import page, run

    out.mkdir(parents=True, exist_ok=True)  # a bad path must fail before the work, not after

    with TerminalReporter() as reporter:
        result = run.audit(photos, options, full=full, reporter=reporter)
    saved = page.save_audit(result, out)
    if not as_json:
        print_table(page.ATTACK_HEADER, page.attack_rows(result))
        print(f"\n{result.verdict}")
    _say(as_json, result.summary() | {"page": str(saved)}, f"See for yourself: {saved}")


@app.command()
def demo(
    photos: flags.MaybePhotos = None,
    out: Annotated[Path, typer.Option(help="Folder for the picture.")] = Path("veilvit-demo"),
    backbone: Annotated[str | None, typer.Option(help="A timm ViT checkpoint.")] = None,
    epochs: flags.Epochs = None,
    as_json: flags.AsJson = False,
) -> None:
    """Run all three parties on this machine, in both schemes, on sample photos or your own."""
    from veilvit_owner.demo import run_demo

    with TerminalReporter() as reporter:
        result = run_demo(photos, out, backbone, epochs, reporter)
    if not as_json:
        rows = ((s, f"{e.accuracy:.3f}", e.images) for s, e in result.evaluations.items())
        print_table(("Scheme", "Test accuracy", "Photos"), rows)
    schemes = {str(scheme): dataclasses.asdict(e) for scheme, e in result.evaluations.items()}
    text = f"Photos beside what was sent: {result.picture}"
    _say(as_json, {**schemes, "picture": str(result.picture)}, text)


@app.command()
def samples(out: Annotated[Path, typer.Argument(help="The folder to write.")]) -> None:
    """Write the demo's sample photos, to try the other commands on."""
    from veilvit_owner.samples import write_samples

    write_samples(out)
    print(printable(f"Saved sample photos in {out}."))


@contextmanager
def _owner(
    server: str | None,
    token: str | None,
    home: Path | None,
    allow_http: bool | None,
    resumable: str | None = None,
) -> Iterator[Owner]:
    reporter = TerminalReporter()
    with Owner(server, token, home, allow_http=allow_http, reporter=reporter) as owner, reporter:
        try:
            yield owner
        except KeyboardInterrupt:
            if resumable and owner.home.has(resumable):
                reporter.note(
                    "Interrupted. A job that has started goes on at the server. "
                    f"Pick it up with: veilvit-owner train --name {resumable}"
                )
            raise


def _summary(model: ModelInfo) -> dict[str, Any]:
    best = model.job.progress.best if model.job else None
    headline = {"state": model.state, "validation_accuracy": best and best.validation_accuracy}
    return model.model_dump() | headline


def _show(model: ModelInfo, as_json: bool, next_step: str) -> None:
    if not as_json:
        print_models([model])
    _say(as_json, _summary(model), next_step)


def _say(as_json: bool, result: object, text: str) -> None:
    print(json.dumps(result) if as_json else printable(text))
