"""Starting the gateway, and handing its secret to whoever started it."""

import html
import json
import logging
import os
import re
import secrets
import signal
import socket
import tempfile
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import segno

from veilvit_client.client import Client
from veilvit_client.gateway.app import create_app
from veilvit_shared.errors import InputError
from veilvit_shared.listening import Listener
from veilvit_shared.protocol.connection import checked_url, is_loopback

RETRY_SECONDS = 2  # so that a page can say at once that the server is away
_TOKEN_VARIABLE = "VEILVIT_GATEWAY_TOKEN"


class Place(NamedTuple):
    host: str
    port: int
    certificate: Path | None = None
    key: Path | None = None
    url: str | None = None  # by which others reach it


def run_gateway(client: Client, place: Place, *, as_json: bool, browser: bool = False) -> None:
    local, given = is_loopback(place.host), os.environ.get(_TOKEN_VARIABLE)
    if not (local or place.certificate):
        raise InputError(
            f"On {place.host}, anyone on the way could see the photos and the token.",
            "Add --tls-cert and --tls-key.",
        )
    if given and not re.fullmatch(r"[\w-]{20,200}", given, re.ASCII):
        raise InputError(
            f"{_TOKEN_VARIABLE} must be 20 to 200 letters, digits, dashes and underscores.",
            "Make one with: openssl rand -hex 24",
        )
    token = given or secrets.token_urlsafe(24)
    listener = Listener(*place[:4])
    url = listener.url(socket.gethostname() if place.host in ("0.0.0.0", "::", "") else None)
    url = str(checked_url(place.url)).rstrip("/") if place.url else url
    link = f"{url}/#{token}"  # a browser sends no fragment
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # the caller is told instead
    app = create_app(client, token)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory() as folder:
        if as_json:
            print(json.dumps({"url": url, "token": token}), flush=True)
        elif given and not os.isatty(1):  # this may well be a log
            print(f"The page is at {url}. It asks for the token in {_TOKEN_VARIABLE}.", flush=True)
        else:
            print(f"The page is at {link} until you press Ctrl-C.")
            print(
                "What follows the # is the token. Programs send it as a bearer token.", flush=True
            )
            if not local:
                segno.make(link).terminal(compact=True)
        if browser:
            _open(link, Path(folder, "veilvit.html"))
        listener.run(app)


def _open(link: str, private_file: Path) -> None:
    """By way of a file, because other accounts can read a browser's command line."""
    private_file.write_text(f'<meta http-equiv="refresh" content="0; url={html.escape(link)}">')
    # Some browsers don't return until they are closed.
    threading.Thread(target=webbrowser.open, args=(private_file.as_uri(),), daemon=True).start()
