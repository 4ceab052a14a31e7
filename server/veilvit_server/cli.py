"""The `veilvit-server` command."""

import logging
import os
import signal
import socket
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
import uvicorn
from pydantic import ValidationError

from veilvit_server.database import Database
from veilvit_server.settings import Settings
from veilvit_server.supervisor import stop_with_parent, supervised_trainer
from veilvit_server.tokens import set_up_owner
from veilvit_shared.errors import InputError, first_problem

app = typer.Typer(
    help="Fine-tune and serve encrypted models, without ever holding a key.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_log = logging.getLogger("veilvit.server")

Data = Annotated[
    Path | None,
    typer.Option(
        help="Folder for the database and files (VEILVIT_DATA).", show_default="veilvit-data"
    ),
]


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = 8420,
    data: Data = None,
    tls_cert: Annotated[Path | None, typer.Option(exists=True, help="Certificate, as PEM.")] = None,
    tls_key: Annotated[Path | None, typer.Option(exists=True, help="Its private key.")] = None,
) -> None:
    """Run the API and one trainer."""
    settings = _start(data)
    if tls_key and not tls_cert:
        raise InputError("--tls-key was given without a certificate.", "Add --tls-cert.")
    listener = _listen(host, port)
    database = Database(settings.data)
    set_up_owner(database, settings)
    with supervised_trainer(settings.data), suppress(KeyboardInterrupt):
        from veilvit_server.app import create_app  # torch is slow to load

        api = create_app(settings, database)
        config = uvicorn.Config(
            api,
            ssl_certfile=tls_cert,
            ssl_keyfile=tls_key,
            ws="none",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=10,
        )
        config.load()
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        scheme = "https" if tls_cert else "http"
        _log.info("Serving at %s://%s, on %s", scheme, address, api.state.engine.hardware)
        if settings.owner_token_file.exists():
            _log.info("The owner token is in %s", settings.owner_token_file)
        uvicorn.Server(config).run([listener])


@app.command()
def worker(
    data: Data = None, supervised: Annotated[bool, typer.Option(hidden=True)] = False
) -> None:
    """Run one more trainer, on the same data folder as `serve`."""
    settings = _start(data)
    _require_data(settings)
    with suppress(KeyboardInterrupt):
        if supervised:
            stop_with_parent()
        os.nice(5)  # queries come first
        from veilvit_server.trainer import Trainer

        Trainer(settings).run()


@app.command()
def reset_token(data: Data = None) -> None:
    """Replace the owner token. Invitations keep working."""
    settings = _start(data)
    _require_data(settings)
    set_up_owner(Database(settings.data), settings, replace=True)
    print(f"The new owner token is in {settings.owner_token_file}")


def _start(data: Path | None) -> Settings:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("veilvit").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return Settings(data=data) if data else Settings()
    except ValidationError as error:
        raise InputError(
            f"Bad setting: {first_problem(error)}.", "Correct that VEILVIT_ variable."
        ) from None


def _require_data(settings: Settings) -> None:
    if not (settings.data / "veilvit.db").exists():
        raise InputError(
            f"{settings.data} holds no server's data.", "Pass the --data folder that `serve` uses."
        )


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"Can't listen on {host}, port {port}: {error.strerror}.",
            "Choose another --host or --port.",
        ) from None
