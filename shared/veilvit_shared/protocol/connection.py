"""HTTP to a server that is not trusted: its replies are bounded, validated and never followed."""

import io
import ipaddress
import math
import random
import re
import ssl
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from typing import IO, Any, NamedTuple, TypeVar

import httpx
from pydantic import BaseModel, ValidationError
from socksio import SOCKSError

from veilvit_shared import errors
from veilvit_shared.protocol.messages import ErrorReply

MAX_REPLY_BYTES = 16 * 2**20
RETRY_SECONDS = 90
_FIRST_CONTACT_SECONDS = 2  # a wrong address is more likely than a restart
_LONGEST_PAUSE_SECONDS = 8
_PATIENCE_SECONDS = 300
_SLOWEST_BYTES_PER_SECOND = 10_000
_MAX_HEAD_BYTES = 2**18

Reply = TypeVar("Reply", bound=BaseModel)


class Request(NamedTuple):
    method: str
    path: str
    content: bytes | Iterable[bytes] | None = None  # an iterable is read again for each try
    headers: Mapping[str, str] | None = None
    repeatable: bool = True  # if not, it is sent again only where it can't have been acted on


def checked_url(server: str) -> httpx.URL:
    try:
        url = httpx.URL(server.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    well_formed = url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16
    if not well_formed or url.userinfo or url.query:
        raise errors.InputError(
            "The server's address is not a plain http:// or https:// URL.",
            "Write it like http://127.0.0.1:8420, with no password or query.",
        )
    return url


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def trusting(authority: str) -> ssl.SSLContext:
    """Trust only this certificate authority, given as PEM."""
    try:
        return ssl.create_default_context(cadata=authority)
    except (ssl.SSLError, TypeError, ValueError):
        raise errors.InputError(
            "The certificate authority can't be read.", "Give its certificate, as PEM."
        ) from None


def _proxy_for(url: httpx.URL) -> httpx.Proxy | None:
    """httpx's own reading of the environment fails on a network in NO_PROXY, such as fd00::/8."""
    from urllib.request import getproxies, proxy_bypass

    def lies_in(network: str) -> bool:
        with suppress(ValueError):
            return ipaddress.ip_address(url.host) in ipaddress.ip_network(network.strip(), False)
        return False

    proxies = getproxies()
    address = proxies.get("https") or proxies.get("all")
    if (
        not address
        or proxy_bypass(url.netloc.decode())
        or any(map(lies_in, proxies.get("no", "").split(",")))
    ):
        return None
    try:
        return httpx.Proxy(address if "://" in address else f"http://{address}")
    except (ValueError, httpx.InvalidURL):
        raise errors.InputError(
            "The proxy in HTTPS_PROXY or ALL_PROXY can't be used.",
            "Write it like http://host:3128 or socks5://host:1080, or add the server to NO_PROXY.",
        ) from None


class Connection:
    def __init__(
        self,
        server: str,
        token: str,
        *,
        allow_http: bool = False,
        authority: str | None = None,
        timeout: float | None = None,
        retry_seconds: float | None = None,
    ) -> None:
        """A request ends within `timeout`. A server that is away is tried for `retry_seconds`."""
        if timeout is not None and not 0 < timeout < 1e9:
            raise errors.InputError(
                f"The timeout can't be {timeout}.", "Give some seconds above 0."
            )
        self._timeout, self._retry_seconds = timeout or math.inf, retry_seconds
        url = checked_url(server)
        secure = url.scheme == "https"
        if not (secure or allow_http or is_loopback(url.host)):
            raise errors.InputError(
                f"{url} is plain HTTP, so anyone on the way could read the token.",
                "Use https://, or pass --allow-http on a network that you trust.",
            )
        if not re.fullmatch(r"[!-~]+", token):
            raise errors.TokenError(
                "The token has spaces or characters that no token has.", "Copy it again."
            )
        self.server, self.authority = str(url), authority
        self._reached = False
        self._closed = threading.Event()
        self._heads = _HeadWatch()
        # Plain HTTP must not go through a proxy, and has no use for slow-loading certificates.
        proxy = _proxy_for(url) if secure and not is_loopback(url.host) else None
        self._proxied = proxy is not None
        self._headers = {
            "Authorization": f"Bearer {token}",
            "Accept-Encoding": "identity",
            "User-Agent": "veilvit",
        }
        # Not httpx.Client, which would keep as many cookies as the server cares to set.
        self._http = httpx.HTTPTransport(
            limits=httpx.Limits(keepalive_expiry=4),  # uvicorn hangs up after 5 seconds
            trust_env=False,
            proxy=proxy,
            verify=trusting(authority) if authority else secure and httpx.create_ssl_context(),
        )

    def close(self) -> None:
        self._closed.set()
        self._http.close()

    def call(self, request: Request, kind: type[Reply], message: BaseModel | None = None) -> Reply:
        """Send a JSON message, if any, and read the reply as `kind`."""
        content = message.model_dump_json().encode() if message else None
        headers = {"Content-Type": "application/json", **(request.headers or {})}
        body, _ = self.send(request._replace(content=content, headers=headers))
        try:
            return kind.model_validate_json(body)
        except ValidationError as error:
            raise self.bad_reply(errors.first_problem(error)) from None

    def send(self, request: Request) -> tuple[bytes, httpx.Headers]:
        headers = self.stream(request, body := io.BytesIO(), MAX_REPLY_BYTES)
        return body.getvalue(), headers

    def stream(self, request: Request, sink: IO[bytes], limit: int) -> httpx.Headers:
        """Write a reply of at most `limit` bytes to `sink`. Try again while the server is away."""
        pause, first_failure, deadline = 0.25, None, time.monotonic() + self._timeout
        while True:
            try:
                return self._once(request, sink, limit, deadline)
            except (errors.BusyError, errors.RateError) as error:
                failure: errors.VeilvitError = error
                pause = max(pause, 1)  # what our server's Retry-After asks for
            except httpx.TransportError as error:
                failure = self._unreachable(error)
                unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                if not (request.repeatable or unsent):
                    raise failure from None
            first_failure = first_failure or time.monotonic()
            patience = RETRY_SECONDS if self._retry_seconds is None else self._retry_seconds
            patience = patience if self._reached else min(patience, _FIRST_CONTACT_SECONDS)
            wait = pause * random.uniform(1, 1.5)
            out_of_time = time.monotonic() + wait > min(first_failure + patience, deadline)
            if out_of_time or self._closed.wait(wait):
                raise failure
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def bad_reply(self, problem: str) -> errors.BadReplyError:
        return errors.BadReplyError(
            f"The reply from {self.server} can't be used ({problem}).",
            "Check that a veilvit server is at this address, and ask its operator for the log.",
        )

    def _once(
        self, request: Request, sink: IO[bytes], limit: int, deadline: float
    ) -> httpx.Headers:
        method, path, content, headers, _ = request
        sink.seek(0)
        sink.truncate()
        self._heads.last_moment = deadline
        left = min(max(deadline - time.monotonic(), 0.001), _PATIENCE_SECONDS)
        timeout = httpx.Timeout(left, connect=min(left, 10)).as_dict()
        sent = httpx.Request(
            method,
            self.server.rstrip("/") + path,
            content=content,
            headers={**self._headers, **(headers or {})},
            extensions={"timeout": timeout, "trace": self._heads.trace},
        )
        try:
            with closing(self._http.handle_request(sent)) as response:
                self._reached = True
                if not response.is_success:
                    raise self._refusal(response)
                self._copy(response, sink, limit)
                return response.headers
        except _EndlessHeadError:
            raise self.bad_reply("its headers never end") from None
        except SOCKSError as error:
            raise httpx.ProxyError(f"the SOCKS proxy: {error}") from None

    def _copy(self, response: httpx.Response, sink: IO[bytes], limit: int) -> None:
        started, size = time.monotonic(), 0
        for chunk in response.iter_raw():  # raw, so that a compressed bomb stays small
            size += len(chunk)
            if size > limit:
                raise self.bad_reply(f"it is larger than {limit:,} bytes")
            if time.monotonic() - started > _PATIENCE_SECONDS + size / _SLOWEST_BYTES_PER_SECOND:
                raise self.bad_reply("it arrives too slowly")
            sink.write(chunk)

    def _refusal(self, response: httpx.Response) -> Exception:
        body, status = io.BytesIO(), response.status_code
        self._copy(response, body, 2**16)
        try:
            reply = ErrorReply.model_validate_json(body.getvalue())
        except ValidationError:
            if status in (429, 502, 503, 504):  # from a proxy in front of the server
                return httpx.ProxyError(f"HTTP status {status}")
            if status == errors.TooLargeError.status:
                return errors.TooLargeError(
                    f"A proxy in front of {self.server} refuses a request of this size.",
                    "Its operator must raise the limit, which in nginx is client_max_body_size.",
                )
            return self.bad_reply(f"HTTP status {status}")
        return errors.REFUSALS.get(reply.code, errors.RefusedError)(reply.error, reply.hint)

    def _unreachable(self, error: httpx.TransportError) -> errors.UnreachableError:
        hint = "Check the address, and that `veilvit-server serve` is running there."
        if isinstance(error, httpx.ProxyError) or self._proxied:
            hint = "Check the address, the server, and any proxy on the way."
        if re.search("key usage|Key Identifier|not marked critical", str(error)):
            hint = (
                "Python 3.13 and later refuse a certificate or an authority without such "
                "extensions. The operator must make them anew, as the server's guide shows."
            )
        elif "CERTIFICATE_VERIFY_FAILED" in str(error):
            hint = "Check the address. For a private authority, the owner passes --ca-file."
        cause = str(error) or type(error).__name__
        return errors.UnreachableError(f"Can't reach the server at {self.server} ({cause}).", hint)


class _EndlessHeadError(Exception):
    pass


class _HeadWatch(threading.local):
    """Bounds what comes before a reply's body, since httpx takes "100 Continue" without end.

    It also ends a whole reply at the `last_moment`, where httpx would time each read alone.
    """

    deadline: float | None = None
    last_moment = math.inf
    size = 0

    def trace(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith((".connect_tcp.complete", ".start_tls.complete")):
            self._watch(details["return_value"])
        elif ".receive_response_headers." in event:
            waiting = event.endswith(".started")
            self.deadline, self.size = time.monotonic() + _PATIENCE_SECONDS if waiting else None, 0

    def _watch(self, stream: Any) -> None:
        read = stream.read

        def read_within_bounds(max_bytes: int, timeout: float | None = None) -> bytes:
            if self.deadline and (self.size > _MAX_HEAD_BYTES or time.monotonic() > self.deadline):
                raise _EndlessHeadError
            left = max(self.last_moment - time.monotonic(), 0)
            if not left:
                raise httpx.ReadTimeout("timed out")
            content: bytes = read(max_bytes, min(timeout or _PATIENCE_SECONDS, left))
            self.size += len(content)
            return content

        stream.read = read_within_bounds
