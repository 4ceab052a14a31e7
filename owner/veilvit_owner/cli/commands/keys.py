"""Commands on invitations and keys."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from veilvit_owner.cli import flags
from veilvit_owner.cli.display import TerminalReporter, moment, print_table, say, show_model
from veilvit_owner.cli.flags import AsJson, Connect
from veilvit_owner.keystore.home import Home
from veilvit_shared.files import refuse_existing


def invite(
    connect: Connect,
    name: flags.Model,
    out: Annotated[Path, typer.Option(help="The invitation file to write.")],
    server_url: Annotated[
        str | None, typer.Option(help="The server's address, as the client reaches it.")
    ] = None,
    expires: Annotated[
        timedelta | None,
        typer.Option(
            parser=flags.parse_duration,
            metavar="TIME",
            help="Such as 12h or 30d.",
            show_default="never",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a file that lets a client query a model.

    Example: veilvit-owner invite flowers --out flowers.invite --expires 30d
    """
    with connect() as owner:
        made = owner.invite(name, out, server_url=server_url, expires=expires)
    text = (
        f"Saved invitation {made.id} as {out}, for a client that reaches the server at "
        f"{made.server} (--server-url changes that). It holds the image key: hand it over "
        "privately, never through the server."
    )
    say(as_json, {"id": made.id, "file": str(out), "server": made.server}, text)


def invitations(connect: Connect, name: flags.Model, as_json: AsJson = False) -> None:
    """List a model's invitations.

    Example: veilvit-owner invitations flowers
    """
    with connect() as owner:
        listed = owner.invitations(name)
    if listed and not as_json:
        rows = (
            (i.id, moment(i.created), moment(i.expires) if i.expires else "never") for i in listed
        )
        print_table(("Invitation", "Made", "Expires"), rows)
    else:
        say(as_json, [each.model_dump() for each in listed], f"{name} has no invitations.")


def revoke(
    connect: Connect,
    name: flags.Model,
    invitation: Annotated[str, typer.Argument(help="Its id, or its file.")],
    as_json: AsJson = False,
) -> None:
    """End one invitation.

    Example: veilvit-owner revoke flowers flowers.invite
    """
    with connect() as owner:
        owner.revoke(name, invitation)
    text = f"Revoked. Its holder keeps the image key until you run: veilvit-owner rotate {name}"
    say(as_json, {"revoked": invitation}, text)


def rotate(connect: Connect, name: flags.Model, as_json: AsJson = False) -> None:
    """Move a model to new keys, without training again. All its invitations end.

    Example: veilvit-owner rotate flowers
    """
    with connect() as owner:
        model = owner.rotate(name)
    text = (
        "The keys are new: back them up, and invite your clients again. "
        "A server that tries can recover these too."
    )
    if model.network.ordered and not model.network.reads_whole_photos:
        text += " A Swin keeps its block order: only a new model gets another."
    show_model(model, as_json, text)


def export_keys(
    home: Home,
    name: flags.Model,
    out: Annotated[Path, typer.Option(help="The file to write.")],
    as_json: AsJson = False,
) -> None:
    """Save a model's keys under a passphrase, which is asked for or read from VEILVIT_PASSPHRASE.

    Example: veilvit-owner export-keys flowers --out flowers.keys
    """
    from veilvit_owner import key_bundles

    refuse_existing(out)
    home.keys(name)  # a wrong name must fail before anything is typed
    key_bundles.export_keys(home, name, out, _passphrase(twice=True))
    if home.watermarks(name):
        TerminalReporter().warn(
            f"Watermark records are not in it. Copy {home.watermarks(name)[0].parent} and "
            f"{home.signing_key} too."
        )
    say(as_json, {"file": str(out)}, f"Saved {out}. Without the passphrase, nobody can open it.")


def import_keys(
    home: Home,
    bundle: Annotated[Path, typer.Argument(help="The file from export-keys.", exists=True)],
    as_json: AsJson = False,
) -> None:
    """Bring in keys that were exported on another machine.

    Example: veilvit-owner import-keys flowers.keys
    """
    from veilvit_owner import key_bundles

    name = key_bundles.import_keys(home, bundle, _passphrase(twice=False))
    say(as_json, {"name": name}, f"The keys of {name} are in {home.folder(name)}.")


def _passphrase(twice: bool) -> str:
    return os.environ.get("VEILVIT_PASSPHRASE") or typer.prompt(
        "Passphrase", hide_input=True, confirmation_prompt=twice, err=True
    )
