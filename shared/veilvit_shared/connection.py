"""HTTP to a server that is not trusted: its replies are bounded, validated and never followed."""

import io
import ipaddress
import re
import time
from collections.abc import Iterable, Mapping
from typing import IO, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from veilvit_shared.errors import (
    REFUSALS,
    BadReplyError,
    InputError,
    RefusedError,
    TokenError,
    UnreachableError,
    VeilvitError,
    first_problem,
)
from veilvit_shared.messages import ErrorReply

MAX_REPLY_BYTES = 16 * 2**20
_PATIENCE_SECONDS = 300
_SLOWEST_BYTES_PER_SECOND = 10_000

Reply = TypeVar("Reply", bound=BaseModel)


def checked_url(server: str) -> httpx.URL:
    try:
        url = httpx.URL(server.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    well_formed = url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16
    if not well_formed or url.userinfo or url.query:
        raise InputError(
            "The server's address is not a plain http:// or https:// URL.",
            "Write it like http://127.0.0.1:8420, with no password or query.",
        )
    return url


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Connection:
    def __init__(self, server: str, token: str, *, allow_http: bool = False) -> None:
        url = checked_url(server)
        secure = url.scheme == "https"
        if not (secure or allow_http or is_loopback(url.host)):
            raise InputError(
                f"{url} is plain HTTP, so anyone on the way could read the token.",
                "Use https://, or pass --allow-http on a network that you trust.",
            )
        if not re.fullmatch(r"[!-~]+", token):
            raise TokenError(
                "The token has spaces or characters that no token has.", "Copy it again."
            )
        self.server = str(url)
        # Plain HTTP must not go through a proxy, and has no use for slow-loading certificates.
        self._http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}", "Accept-Encoding": "identity"},
            timeout=httpx.Timeout(_PATIENCE_SECONDS, connect=10),
            trust_env=secure,
            verify=secure,
        )

    def close(self) -> None:
        self._http.close()

    def call(
        self, method: str, path: str, kind: type[Reply], message: BaseModel | None = None
    ) -> Reply:
        """Send a JSON message, if any, and read the reply as `kind`."""
        content = message.model_dump_json().encode() if message else None
        body, _ = self.send(method, path, content, {"Content-Type": "application/json"})
        try:
            return kind.model_validate_json(body)
        except ValidationError as error:
            raise self.bad_reply(first_problem(error)) from None

    def send(
        self,
        method: str,
        path: str,
        content: bytes | Iterable[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> tuple[bytes, httpx.Headers]:
        body = io.BytesIO()
        reply_headers = self.stream(method, path, body, MAX_REPLY_BYTES, content, headers)
        return body.getvalue(), reply_headers

    def stream(
        self,
        method: str,
        path: str,
        sink: IO[bytes],
        limit: int,
        content: bytes | Iterable[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> httpx.Headers:
        """Write a reply of at most `limit` bytes to `sink`."""
        try:
            with self._http.stream(method, path, content=content, headers=headers) as response:
                if not response.is_success:
                    raise self._refusal(response)
                self._copy(response, sink, limit)
                return response.headers
        except httpx.TransportError as error:
            raise UnreachableError(
                f"Can't reach the server at {self.server} ({str(error) or type(error).__name__}).",
                "Check the address, and that `veilvit-server serve` is running there.",
            ) from None

    def bad_reply(self, problem: str) -> BadReplyError:
        return BadReplyError(
            f"The reply from {self.server} can't be used ({problem}).",
            "Check that a veilvit server is at this address, and ask its operator for the log.",
        )

    def _copy(self, response: httpx.Response, sink: IO[bytes], limit: int) -> None:
        started, size = time.monotonic(), 0
        for chunk in response.iter_raw():  # raw, so that a compressed bomb stays small
            size += len(chunk)
            if size > limit:
                raise self.bad_reply(f"it is larger than {limit:,} bytes")
            if time.monotonic() - started > _PATIENCE_SECONDS + size / _SLOWEST_BYTES_PER_SECOND:
                raise self.bad_reply("it arrives too slowly")
            sink.write(chunk)

    def _refusal(self, response: httpx.Response) -> VeilvitError:
        body = io.BytesIO()
        self._copy(response, body, 2**16)
        try:
            reply = ErrorReply.model_validate_json(body.getvalue())
        except ValidationError:
            return self.bad_reply(f"HTTP status {response.status_code}")
        return REFUSALS.get(reply.code, RefusedError)(reply.error, reply.hint)
