"""Commands that send photos and train."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from veilvit_owner.cli import flags
from veilvit_owner.cli.display import TerminalReporter, print_table, say, show_model
from veilvit_owner.cli.flags import AsJson, Connect
from veilvit_owner.options import Options
from veilvit_owner.owner import Owner
from veilvit_shared.errors import InputError
from veilvit_shared.files import replace_private
from veilvit_shared.photos.pictures import png
from veilvit_shared.protocol.messages import ModelInfo

_DRY_RUN_PICTURE = Path("veilvit-dry-run.png")


def train(
    connect: Connect,
    options: dict[str, Any],
    photos: flags.MaybePhotos = None,
    name: Annotated[str | None, typer.Option(help="The model's name. The server sees it.")] = None,
    epochs: flags.Epochs = None,
    recipe: flags.Recipe = None,
    detach: flags.Detach = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be sent. It needs no server.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Go from photos to a served model. Without PHOTOS, pick a model up where it was left.

    Example: veilvit-owner train photos/ --name flowers

    Example: veilvit-owner train labels.csv --dry-run
    """
    if dry_run:
        return _dry_run(photos, options, as_json)
    if name is None:
        raise InputError("The model needs a name.", "Add --name, such as --name flowers.")
    with _resumable(connect, name) as owner:
        model = owner.train(
            photos, name=name, options=options, epochs=epochs, recipe=recipe, detach=detach
        )
    _show_trained(model, as_json)


def upload(
    connect: Connect,
    options: dict[str, Any],
    photos: flags.Photos,
    name: flags.Name,
    epochs: flags.Epochs = None,
    recipe: flags.Recipe = None,
    as_json: AsJson = False,
) -> None:
    """The first half of train: make keys, encrypt and upload.

    Example: veilvit-owner upload photos.zip --name flowers
    """
    with _resumable(connect, name) as owner:
        model = owner.upload(photos, name=name, options=options, epochs=epochs, recipe=recipe)
    show_model(model, as_json, f"Next: veilvit-owner train --name {name}")


def add(
    connect: Connect,
    photos: flags.Photos,
    name: flags.Name,
    epochs: flags.Epochs = None,
    detach: flags.Detach = False,
    keep_near_duplicates: flags.KeepNearDuplicates = None,
    as_json: AsJson = False,
) -> None:
    """Send the photos that a model lacks, and train its next version. Invitations keep working.

    Example: veilvit-owner add more-photos/ --name flowers
    """
    with _resumable(connect, name) as owner:
        keep = bool(keep_near_duplicates)
        model = owner.add(
            photos, name=name, epochs=epochs, detach=detach, keep_near_duplicates=keep
        )
    _show_trained(model, as_json)


def cancel(connect: Connect, name: flags.Model, as_json: AsJson = False) -> None:
    """Stop a model's training. Its upload stays, and so does what is already served.

    Example: veilvit-owner cancel flowers
    """
    with connect() as owner:
        model = owner.cancel(name)
    show_model(model, as_json, f"Start again with: veilvit-owner train --name {name}")


@contextmanager
def _resumable(connect: Connect, name: str) -> Iterator[Owner]:
    with connect() as owner:
        try:
            yield owner
        except KeyboardInterrupt:
            if owner.home.has(name):
                TerminalReporter().note(
                    "Interrupted. A job that has started goes on at the server. "
                    f"Pick it up with: veilvit-owner train --name {name}"
                )
            raise


def _show_trained(model: ModelInfo, as_json: bool) -> None:
    name = model.name
    if model.state == "succeeded":
        show_model(model, as_json, f"Next: veilvit-owner invite {name} --out {name}.invite")
    else:
        show_model(model, as_json, f"Follow it with: veilvit-owner train --name {name}")


def _dry_run(photos: Path | None, options: dict[str, Any], as_json: bool) -> None:
    if photos is None:
        raise InputError("A dry run needs photos.", "Give their folder, zip or CSV.")
    from veilvit_owner.dry_run import dry_run

    with TerminalReporter() as reporter:
        result = dry_run(photos, Options(**options), reporter)
    replace_private(_DRY_RUN_PICTURE, png(result.picture))
    if not as_json:
        rows = ((label, *sizes.values()) for label, sizes in result.counts.items())
        print_table(("Class", "Train", "Validation", "Test (not sent)"), rows)
        for problem in ("", *result.problems):
            say(False, None, problem)
    summary = {
        "classes": result.counts,
        "problems": result.problems,
        "all_problems": result.all_problems,
        "upload_bytes": result.upload_bytes,
        "picture": str(_DRY_RUN_PICTURE),
    }
    text = (
        f"The upload would take {result.upload_bytes / 1e6:,.0f} MB, with the model. "
        f"Nothing was sent. To see what would be, open {_DRY_RUN_PICTURE}"
    )
    say(as_json, summary, text)
