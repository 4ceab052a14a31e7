"""Running an HTTP application on uvicorn, so that idle connections can't use the server up."""

import asyncio
import functools
import socket
import ssl
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from veilvit_shared.errors import InputError

HEAD_SECONDS, MAX_HEAD_BYTES = 10, 2**16
# For FastAPI. Its two pages of docs load scripts from other sites.
NO_OUTSIDE_CONTACT: dict[str, Any] = {
    "docs_url": None,
    "redoc_url": None,
    "telemetry": {"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
}
_GRACE_SECONDS = 20
_MOST_WAITING, _MOST_BACKLOG = 10_000, 2048


class Listener:
    """It takes its port at once, so that a bad address or certificate fails before slow work."""

    def __init__(
        self, host: str, port: int, certificate: Path | None = None, key: Path | None = None
    ) -> None:
        self._tls = _tls(certificate, key)
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family)
        except OSError as error:
            raise InputError(
                f"Can't listen on {host}, port {port}: {error.strerror}.",
                "Choose another --host or --port.",
            ) from None
        # Or a reply's body would wait 40 ms for its head to be acknowledged.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._host = host

    def url(self, host: str | None = None) -> str:
        host = host or self._host
        name = f"[{host}]" if ":" in host else host
        return f"{'https' if self._tls else 'http'}://{name}:{self._socket.getsockname()[1]}"

    def run(self, app: ASGIApp) -> None:
        # Half of the files that may be open are left for requests, and for their work.
        most = min(_open_file_limit() // 2, _MOST_WAITING)
        protocol: Any = functools.partial(_Connection, tls=self._tls, waiting={}, most=most)
        config = uvicorn.Config(
            app,
            http=protocol,
            loop="asyncio",  # uvloop would read a handshake's first bytes before TLS has started
            backlog=min(most // 4, _MOST_BACKLOG),  # all are accepted before any old one is closed
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        uvicorn.Server(config).run([self._socket])


class _Connection(HttpToolsProtocol):
    """Whenever it has no request under way, the next one's head must come soon and be small.

    If too many connections wait so, the oldest is closed. TLS starts here and not in uvicorn, which
    would tell of a connection only after its handshake.
    """

    def __init__(
        self,
        tls: ssl.SSLContext | None,
        waiting: "dict[_Connection, asyncio.TimerHandle]",
        most: int,
        **given: Any,
    ) -> None:
        super().__init__(**given)
        self._tls, self._waiting, self._most = tls, waiting, most
        self._early: bytearray | None = bytearray()  # what comes before the handshake is reported
        self._head_bytes: int | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._plain = self.transport = transport
        self._start_waiting()
        if self._tls:
            transport.pause_reading()
            self._handshake = self.loop.create_task(self._start_tls(self._tls))
        else:
            self._begin(transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(error)

    def data_received(self, data: bytes | memoryview) -> None:
        if self._early is not None:
            self._early += data
            return
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self._hang_up()

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()
        self._stop_waiting()

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._start_waiting()
        super().on_response_complete()

    async def _start_tls(self, tls: ssl.SSLContext) -> None:
        with suppress(OSError):
            if not self._plain.is_closing() and (
                secured := await self.loop.start_tls(self._plain, self, tls, server_side=True)
            ):
                return self._begin(secured)
        self._hang_up()

    def _begin(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        early, self._early = self._early, None
        if early:
            self.data_received(bytes(early))

    def _start_waiting(self) -> None:
        self._stop_waiting()
        self._waiting[self] = self.loop.call_later(HEAD_SECONDS, self._time_out)
        if len(self._waiting) > self._most:
            next(iter(self._waiting))._hang_up()

    def _stop_waiting(self) -> None:
        if timer := self._waiting.pop(self, None):
            timer.cancel()

    def _time_out(self) -> None:
        if self._plain.get_write_buffer_size():  # the end of a reply is still on its way
            return self._start_waiting()
        self._hang_up()

    def _hang_up(self) -> None:
        self._stop_waiting()
        self._plain.abort()


def _tls(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if key and not certificate:
        raise InputError("--tls-key was given without a certificate.", "Add --tls-cert.")
    if not certificate:
        return None
    try:
        (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key, "")
    except ssl.SSLError:
        raise InputError(
            "The certificate and key can't be used.",
            "Give --tls-cert and --tls-key a matching pair, as PEM without a passphrase.",
        ) from None
    return context


def _open_file_limit() -> int:
    if sys.platform == "win32":
        return _MOST_WAITING
    import resource

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # macOS has a lower limit than it states
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
