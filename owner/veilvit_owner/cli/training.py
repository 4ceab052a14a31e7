"""Commands that send photos and train."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from veilvit_owner.cli import flags
from veilvit_owner.cli.display import Output, Table, TerminalReporter, model_output
from veilvit_owner.cli.flags import Chosen, Connect, option
from veilvit_owner.data.datasets import Photos
from veilvit_owner.options import Options
from veilvit_owner.owner import Owner
from veilvit_owner.reporter import Reporter
from veilvit_owner.workflow.changes import Changes
from veilvit_shared.errors import InputError
from veilvit_shared.files import replace_private
from veilvit_shared.photos.pictures import png
from veilvit_shared.protocol.messages import ModelInfo

_DRY_RUN_PICTURE = "veilvit-dry-run.png"
_SHOWN = 20  # of each kind of change
_FILES = "The photos' files or folders, as they were sent. They need not exist any more."
_DRY_RUN = "Only show what would be sent, and any problems. It needs no server."


def train(
    connect: Connect,
    options: Chosen,
    reporter: Reporter,
    photos: flags.MaybePhotos = None,
    name: Annotated[str | None, option("The model's name, which the server sees.")] = None,
    dry_run: Annotated[bool, option(_DRY_RUN, None, "--dry-run")] = False,
    epochs: flags.Epochs = None,
    detach: flags.Detach = False,
    recipe: flags.Recipe = None,
) -> Output:
    """Encrypt and upload photos, and have a model trained on them and served.

    Without PHOTOS, it picks a model up where it was left.

    Example: veilvit-owner train photos/ --name flowers

    Example: veilvit-owner train labels.csv --dry-run
    """
    if dry_run:
        return _dry_run(photos, Options(**options), reporter)
    if name is None:
        raise InputError("The model needs a name.", "Add --name, such as --name flowers.")
    with _resumable(connect(), name) as owner:
        model = owner.train(
            photos, name=name, options=options, epochs=epochs, recipe=recipe, detach=detach
        )
    return _trained(model)


def upload(
    connect: Connect,
    options: Chosen,
    photos: flags.Photos,
    name: flags.Name,
    epochs: flags.Epochs = None,
    recipe: flags.Recipe = None,
) -> Output:
    """Make keys, encrypt and upload, but don't train yet.

    Example: veilvit-owner upload photos.zip --name flowers
    """
    with _resumable(connect(), name) as owner:
        model = owner.upload(photos, name=name, options=options, epochs=epochs, recipe=recipe)
    return model_output(model, f"Next: veilvit-owner train --name {name}")


def add(
    connect: Connect,
    photos: flags.Photos,
    name: flags.Name,
    epochs: flags.Epochs = None,
    detach: flags.Detach = False,
    duplicates: flags.KeepNearDuplicates = False,
    layout: flags.KeepSharedLayout = False,
) -> Output:
    """Send the photos that a model lacks, and train its next version.

    Example: veilvit-owner add more-photos/ --name flowers
    """
    keep = {"keep_near_duplicates": duplicates, "keep_shared_layout": layout}
    with _resumable(connect(), name) as owner:
        model = owner.add(photos, name=name, epochs=epochs, detach=detach, **keep)
    return _trained(model)


def sync(
    connect: Connect,
    reporter: TerminalReporter,
    photos: flags.Photos,
    name: flags.Name,
    yes: flags.Yes = False,
    epochs: flags.Epochs = None,
    detach: flags.Detach = False,
    duplicates: flags.KeepNearDuplicates = False,
    layout: flags.KeepSharedLayout = False,
) -> Output:
    """Make a model hold just these photos: add, remove and relabel, and then train.

    Example: veilvit-owner sync photos/ --name flowers
    """
    counts = dict.fromkeys(("added", "removed", "relabelled"), 0)

    def confirm(changes: Changes) -> bool:
        counts.update({kind: len(getattr(changes, kind)) for kind in counts})
        counts["removed"] += changes.unknown
        for line in _listed(changes):
            reporter.note(line)
        return yes or reporter.confirm(f"{changes} Go on?")

    keep = {"keep_near_duplicates": duplicates, "keep_shared_layout": layout}
    with _resumable(connect(), name) as owner:
        model = owner.sync(photos, name=name, confirm=confirm, epochs=epochs, detach=detach, **keep)
    if counts["removed"] and any(version.learned_from_removed for version in model.versions):
        reporter.warn(
            "Earlier versions learned from the removed photos. `forget` erases those too."
        )
    return _trained(model, **counts)


def forget(
    connect: Connect,
    reporter: TerminalReporter,
    name: flags.Model,
    files: Annotated[list[Path], typer.Argument(help=_FILES)],
    yes: flags.Yes = False,
    epochs: flags.Epochs = None,
    detach: flags.Detach = False,
) -> Output:
    """Erase photos from a model, from the versions trained on them, and from your records.

    A dishonest server may keep copies.

    Example: veilvit-owner forget flowers photos/rose/0412.jpg
    """
    if (folder := next(filter(Path.is_dir, files), None)) and not yes and sys.stdin.isatty():
        reporter.confirm(f"Erase all the photos of the folder {folder} from {name}?")
    with _resumable(connect(), name) as owner:
        model = owner.forget(name, files, epochs=epochs, detach=detach)
    reporter.warn(
        "The server says that it has erased them, but a dishonest server may keep copies. So do "
        "its backups, your exported keys and any model that you downloaded."
    )
    return _trained(model)


def cancel(connect: Connect, name: flags.Model) -> Output:
    """Stop a model's training. Its upload stays, and so does what is already served.

    Example: veilvit-owner cancel flowers
    """
    model = connect().cancel(name)
    return model_output(model, f"Start again with: veilvit-owner train --name {name}")


@contextmanager
def _resumable(owner: Owner, name: str) -> Iterator[Owner]:
    try:
        yield owner
    except KeyboardInterrupt:
        if owner.home.has(name):
            TerminalReporter().note(
                "Interrupted. A job that has started goes on at the server. "
                f"Pick it up with: veilvit-owner train --name {name}"
            )
        raise


def _trained(model: ModelInfo, **counts: int) -> Output:
    name = model.name
    if model.state != "succeeded":
        next_step = f"Follow it with: veilvit-owner train --name {name}"
    elif len(model.versions) > 1:
        next_step = f"Set its versions side by side with: veilvit-owner compare {name} PHOTOS"
    else:
        next_step = f"Next: veilvit-owner invite {name} --out {name}.invite"
    return model_output(model, next_step, **counts)


def _listed(changes: Changes) -> Iterator[str]:
    kinds = {"add": changes.added, "remove": changes.removed, "relabel": changes.relabelled}
    for verb, listed in kinds.items():
        for path, *labels in listed[:_SHOWN]:
            yield f"{verb:8}{path} ({' to '.join(filter(None, labels))})"
        if len(listed) > _SHOWN:
            yield f"{verb:8}{len(listed) - _SHOWN} more"
    if changes.unknown:
        yield f"remove  {changes.unknown} photos that this home has no record of"


def _dry_run(photos: Photos | None, options: Options, reporter: Reporter) -> Output:
    if photos is None:
        raise InputError("A dry run needs photos.", "Give their folder, zip or CSV.")
    from veilvit_owner.dry_run import dry_run

    result = dry_run(photos, options, reporter)
    replace_private(Path(_DRY_RUN_PICTURE), png(result.picture))
    fields = {
        name: getattr(result, name)
        for name in ("notes", "problems", "all_problems", "upload_bytes")
    }
    text = (
        f"The upload would take {result.upload_bytes / 1e6:,.0f} MB, with the model. "
        f"Nothing was sent. To see what would be, open {_DRY_RUN_PICTURE}"
    )
    rows = [(label, *sizes.values()) for label, sizes in result.counts.items()]
    table = Table(("Class", "Train", "Validation", "Test (not sent)"), rows)
    summary = {"classes": result.counts, **fields, "picture": _DRY_RUN_PICTURE}
    return Output(summary, [*result.problems, text], [table])
