"""A local page for trying photos. The client serves it: one from the server could steal the key."""

import json
import os
import secrets
import time
from contextlib import suppress
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path
from typing import Any

from veilvit_client.client import Client
from veilvit_shared.errors import InputError, VeilvitError
from veilvit_shared.photos.opening import MAX_FILE_BYTES
from veilvit_shared.photos.pictures import data_url
from veilvit_shared.photos.reading import read_for

_TOP = 5
_CLOSED = "06"  # the TCP state TIME_WAIT, which has no owner
_POLICY = (
    "default-src 'none'; img-src data:; connect-src 'self'; script-src 'nonce-{0}'; "
    "style-src 'nonce-{0}'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


class PageServer(ThreadingHTTPServer):
    def __init__(self, client: Client, port: int) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise InputError(
                f"Can't listen on port {port}: {error.strerror}.", "Choose another --port."
            ) from None
        self.client, self.secret = client, secrets.token_hex(16)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.hosts = {f"{name}:{self.server_port}" for name in ("127.0.0.1", "localhost")}

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Loopback is open to every account on a machine. Linux can say whose connection it is."""
        ends = [f":{client_address[1]:04X}", f":{self.server_port:04X}"]
        with suppress(OSError):
            for table in Path("/proc/net").glob("tcp*"):
                for row in map(str.split, table.read_text().splitlines()):
                    if [row[1][-5:], row[2][-5:]] == ends and row[3] != _CLOSED:
                        return int(row[7]) == os.getuid()
        return True

    def about(self) -> dict[str, Any]:
        invitation = self.client.invitation
        scheme = invitation.cipher.tiling.scheme
        return {"model": invitation.model, "server": invitation.server, "scheme": scheme}

    def classify(self, photo: bytes) -> dict[str, Any]:
        cipher, started = self.client.invitation.cipher, time.perf_counter()
        pixels = read_for(cipher.tiling, photo)
        tiles = self.client.encrypt(pixels)[None]
        encrypted = time.perf_counter()
        [prediction] = self.client.predict_encrypted(tiles, top=_TOP)
        return {
            **asdict(prediction),
            "server_seconds": time.perf_counter() - encrypted,
            "local_seconds": encrypted - started,
            "sent_bytes": tiles.nbytes,
            "photo": data_url(pixels),
            "sent": data_url(cipher.tiling.paste(tiles)[0]),
        }


class _Handler(BaseHTTPRequestHandler):
    server: PageServer
    timeout = 60

    def do_GET(self) -> None:
        if not self._from_our_page(needs_secret=self.path != "/"):
            return
        if self.path == "/":
            page = files(__package__).joinpath("ui.html").read_text("utf-8")
            self._reply(200, page.replace("SECRET", self.server.secret), "text/html")
        elif self.path == "/about":
            self._json(200, self.server.about())
        else:
            self._json(404, {"error": "There is no such page."})

    def do_POST(self) -> None:
        if not self._from_our_page(needs_secret=True):
            return
        length = self.headers.get("Content-Length", "")
        if not (length.isdecimal() and len(length) < 20 and int(length) <= MAX_FILE_BYTES):
            return self._json(413, {"error": f"A photo may take {MAX_FILE_BYTES // 2**20:,} MiB."})
        try:
            self._json(200, self.server.classify(self.rfile.read(int(length))))
        except VeilvitError as error:
            self._json(400, {"error": str(error)})

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _from_our_page(self, needs_secret: bool) -> bool:
        """The host stops DNS rebinding, and the origin and the secret stop other sites."""
        host = self.headers.get("Host")
        secret = self.headers.get("X-Page-Secret", "").encode()
        allowed = (
            host in self.server.hosts
            and self.headers.get("Origin") in (None, f"http://{host}")
            and (not needs_secret or secrets.compare_digest(secret, self.server.secret.encode()))
        )
        if not allowed:
            self._json(403, {"error": f"Only the page at {self.server.url} may ask. Reload it."})
        return allowed

    def _json(self, status: int, content: dict[str, Any]) -> None:
        self._reply(status, json.dumps(content), "application/json")

    def _reply(self, status: int, text: str, kind: str) -> None:
        body = text.encode()
        self.send_response(status)
        for name, value in {
            "Content-Type": f"{kind}; charset=utf-8",
            "Content-Length": str(len(body)),
            "Content-Security-Policy": _POLICY.format(self.server.secret if status == 200 else "x"),
            "Cross-Origin-Resource-Policy": "same-origin",
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-store",
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
