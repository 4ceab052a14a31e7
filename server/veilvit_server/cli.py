"""The `veilvit-server` command."""

import logging
import os
import signal
from contextlib import closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from veilvit_server.logs import set_up_logs
from veilvit_server.settings import MIB, Settings
from veilvit_server.store import backups, owners
from veilvit_server.store.database import Database
from veilvit_server.store.files import Files
from veilvit_server.worker.supervisor import stop_with_parent, supervised_trainer
from veilvit_shared.commands import App
from veilvit_shared.errors import InputError, VeilvitError, first_problem
from veilvit_shared.listening import Listener

app = App("Fine-tune and serve encrypted models, without ever holding a key.")
_log = logging.getLogger("veilvit.server")

_pem = partial(typer.Option, exists=True, metavar="FILE")
_KEEP_TOKENS = "Let the backup's tokens work again, even those that were revoked since."
_DATA = "The folder for the database and files. The default is $VEILVIT_DATA, or veilvit-data."

Data = Annotated[Path | None, typer.Option(metavar="FOLDER", help=_DATA)]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask first.")]
OwnerName = Annotated[str, typer.Argument(help="The owner's name.")]


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8420,
    data: Data = None,
    tls_cert: Annotated[
        Path | None, _pem(envvar="VEILVIT_TLS_CERT", help="The TLS certificate, as PEM.")
    ] = None,
    tls_key: Annotated[Path | None, _pem(envvar="VEILVIT_TLS_KEY", help="Its private key.")] = None,
    trainer: Annotated[bool, typer.Option(help="Whether to run a trainer too.")] = True,
) -> None:
    """Run the API and one trainer.

    Example: veilvit-server serve --host 0.0.0.0 --tls-cert cert.pem --tls-key key.pem
    """
    settings = _start(data)
    listener = Listener(host, port, tls_cert, tls_key)
    database = Database(settings)
    owners.set_up(database, settings)
    training = supervised_trainer(settings.data) if trainer else nullcontext()
    with suppress(KeyboardInterrupt), training:
        from veilvit_server.api.app import create_app  # torch is slow to load
        from veilvit_server.worker.janitor import keeping_tidy

        api = create_app(settings, database)
        engine = api.state.engine
        with closing(engine), keeping_tidy(api.state.files, engine.models, settings):
            _log.info("Serving at %s, on %s", listener.url(), engine.hardware)
            if settings.owner_token_file.exists():
                _log.info("The owner token is in %s", settings.owner_token_file)
            listener.run(api)


@app.command()
def worker(
    data: Data = None, supervised: Annotated[bool, typer.Option(hidden=True)] = False
) -> None:
    """Run one more trainer, with the same settings as `serve`.

    Under torchrun, several processes share each job.

    Example: torchrun --nproc-per-node gpu --max-restarts 1000 -m veilvit_server worker
    """
    settings = _existing(data)
    with suppress(KeyboardInterrupt):
        if supervised:
            stop_with_parent()
        os.nice(10)  # queries come first
        from veilvit_server.worker.trainer import Trainer

        try:
            Trainer(settings).run()
        except VeilvitError:
            raise
        except Exception:
            _log.exception("The trainer has stopped")
            raise typer.Exit(1) from None


@app.command("owners")
def list_owners(data: Data = None) -> None:
    """List the owners, with what they store.

    Example: veilvit-server owners --data veilvit-data
    """
    for name, models, size in owners.usage(Database(_existing(data))):
        print(f"{name:24} {models:4} models {size // MIB:10,} MiB")


@app.command()
def add_owner(name: OwnerName, data: Data = None) -> None:
    """Add an owner, and print their token.

    Example: veilvit-server add-owner clinic > clinic-token
    """
    print(owners.add(Database(_existing(data)), name))


@app.command()
def remove_owner(
    name: OwnerName,
    data: Data = None,
    yes: Yes = False,
) -> None:
    """Remove an owner, with all their models, photos and invitations.

    Example: veilvit-server remove-owner clinic
    """
    settings = _existing(data)
    if not yes:
        typer.confirm(f"Remove {name} and all their models?", abort=True, err=True)
    owners.remove(database := Database(settings), name)
    Files(database, settings).purge()


@app.command()
def reset_token(name: OwnerName = owners.FIRST_OWNER, data: Data = None) -> None:
    """Replace an owner's token, and print the new one. Invitations keep working.

    Example: veilvit-server reset-token clinic > clinic-token
    """
    settings = _existing(data)
    print(owners.replace_token(database := Database(settings), name, "owner"))
    owners.drop_dead_token_file(database, settings)


@app.command()
def metrics_token(data: Data = None) -> None:
    """Print a token that can only read /metrics. It replaces any earlier one.

    Example: veilvit-server metrics-token > prometheus-token
    """
    print(owners.replace_token(Database(_existing(data)), owners.FIRST_OWNER, "metrics"))


@app.command()
def backup(
    folder: Annotated[Path, typer.Argument(help="A new folder to write.")], data: Data = None
) -> None:
    """Copy the database and the files as of one moment. The server may be running.

    Example: veilvit-server backup backups/monday
    """
    settings = _existing(data)
    rows = backups.back_up(Files(Database(settings), settings), folder)
    print(f"Saved {len(rows['models'])} models, in {len(rows['files'])} files, to {folder}.")


@app.command()
def restore(
    folder: Annotated[Path, typer.Argument(help="A folder that `backup` made.")],
    data: Data = None,
    keep_tokens: Annotated[bool, typer.Option("--keep-tokens", help=_KEEP_TOKENS)] = False,
    yes: Yes = False,
) -> None:
    """Replace all that the server holds with a backup, and end every token.

    Example: veilvit-server restore backups/monday
    """
    database = Database(settings := _start(data))
    if owners.names(database) and not yes:
        typer.confirm("Replace all that this server holds now?", abort=True, err=True)
    rows = backups.restore(folder, Files(database, settings), keep_tokens=keep_tokens)
    print(f"Restored {len(rows['models'])} models, in {len(rows['files'])} files.")
    if keep_tokens:
        print("The backup's tokens work again, even those that were revoked or reset since.")
        owners.drop_dead_token_file(database, settings)
        return
    owners.write_first_token(owners.replace_token(database, owners.FIRST_OWNER, "owner"), settings)
    print(
        "Every token and invitation has ended, since some may have been revoked after the backup. "
        f"The first owner's new token is in {settings.owner_token_file}. "
        "Give each other owner one with `reset-token NAME`; owners then invite their clients again."
    )


def _start(data: Path | None) -> Settings:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        settings = Settings(data=data) if data else Settings()
    except ValidationError as error:
        raise InputError(
            f"Bad setting: {first_problem(error)}.", "Correct that VEILVIT_ variable."
        ) from None
    set_up_logs(settings)
    return settings


def _existing(data: Path | None) -> Settings:
    settings = _start(data)
    if not (settings.database_url or (settings.data / "veilvit.db").exists()):
        raise InputError(
            f"{settings.data} holds no server's data.", "Pass the --data folder that `serve` uses."
        )
    return settings
