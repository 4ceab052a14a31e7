"""Commands on invitations and keys."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from veilvit_owner.cli import flags
from veilvit_owner.cli.display import Output, Table, model_output, moment
from veilvit_owner.cli.flags import Connect, option
from veilvit_owner.keystore.home import Home
from veilvit_shared.files import refuse_existing

_URL = "The server's address for the client, if it differs from yours."
_LABEL = "Whom it is for, as `invitations` will show. The server never sees it."
_EXPIRES = "How long it lasts, such as 12h or 30d. By default it never expires."


def invite(
    connect: Connect,
    name: flags.Model,
    out: flags.OutFile,
    server_url: Annotated[str | None, option(_URL, "URL")] = None,
    expires: Annotated[timedelta | None, option(_EXPIRES, "TIME", parser=flags.parse_time)] = None,
    label: Annotated[str | None, option(_LABEL, "LABEL", "--for")] = None,
) -> Output:
    """Write a file that lets a client query a model.

    Example: veilvit-owner invite flowers --out flowers.invite --expires 30d
    """
    made = connect().invite(name, out, server_url=server_url, expires=expires, label=label)
    text = (
        f"Saved invitation {made.id} as {out}, for a client that reaches the server at "
        f"{made.server} (--server-url changes that). It holds the image key: hand it over "
        "privately, never through the server."
    )
    return Output({"id": made.id, "file": str(out), "server": made.server}, text)


def invitations(connect: Connect, name: flags.Model) -> Output:
    """List a model's invitations.

    Example: veilvit-owner invitations flowers
    """
    listed = connect().invitations(name)
    rows = [
        (
            i.id,
            i.label or "",
            *(moment(t) if t else "never" for t in (i.created, i.expires, i.last_used)),
        )
        for i in listed
    ]
    table = Table(("Invitation", "For", "Made", "Expires", "Last used"), rows)
    text = () if listed else f"{name} has no invitations."
    return Output([each.model_dump() for each in listed], text, [table])


def revoke(
    connect: Connect,
    name: flags.Model,
    invitation: Annotated[str, typer.Argument(help="The invitation's id, or its file.")],
) -> Output:
    """End one invitation.

    Example: veilvit-owner revoke flowers flowers.invite
    """
    connect().revoke(name, invitation)
    text = f"Revoked. Its holder keeps the image key until you run: veilvit-owner rotate {name}"
    return Output({"revoked": invitation}, text)


def rotate(connect: Connect, name: flags.Model) -> Output:
    """Move a model to new keys, without training again. All its invitations end.

    Example: veilvit-owner rotate flowers
    """
    model = connect().rotate(name)
    text = (
        "The keys are new: back them up, and invite your clients again. "
        "A server that tries can recover these too."
    )
    if model.network.ordered and not model.network.reads_whole_photos:
        text += " A Swin keeps its block order: only a new model gets another."
    return model_output(model, text)


def export_keys(home: Home, name: flags.Model, out: flags.OutFile) -> Output:
    """Save a model's keys and watermark records under a passphrase, to back them up or move them.

    The passphrase is asked for, or read from $VEILVIT_PASSPHRASE.

    Example: veilvit-owner export-keys flowers --out flowers.keys
    """
    from veilvit_owner import key_bundles

    refuse_existing(out)
    home.keys(name)  # a wrong name must fail before anything is typed
    key_bundles.export_keys(home, name, out, _passphrase(twice=True))
    return Output({"file": str(out)}, f"Saved {out}. Without the passphrase, nobody can open it.")


def import_keys(
    home: Home,
    bundle: Annotated[Path, typer.Argument(help="The file from export-keys.", exists=True)],
) -> Output:
    """Bring in keys that were exported on another machine.

    Example: veilvit-owner import-keys flowers.keys
    """
    from veilvit_owner import key_bundles

    name = key_bundles.import_keys(home, bundle, _passphrase(twice=False))
    return Output({"name": name}, f"The keys of {name} are in {home.folder(name)}.")


def _passphrase(twice: bool) -> str:
    return os.environ.get("VEILVIT_PASSPHRASE") or typer.prompt(
        "Passphrase", hide_input=True, confirmation_prompt=twice, err=True
    )
