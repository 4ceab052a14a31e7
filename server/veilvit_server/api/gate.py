"""The gate that every request passes before its body is read: its token, rate and size."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from veilvit_server.api.refusals import explain
from veilvit_server.serving.engine import Engine
from veilvit_server.settings import MIB, Settings
from veilvit_server.store.database import Database
from veilvit_server.store.owners import Access, authenticate
from veilvit_shared.errors import BusyError, ForbiddenError, RefusedError, TooLargeError
from veilvit_shared.protocol.inference import MAX_QUERY_BYTES
from veilvit_shared.protocol.messages import MAX_SHARD_BYTES, MAX_WEIGHTS_BYTES
from veilvit_shared.rates import RateLimit

_OPEN_PATHS = ("/v2/health/live", "/v2/health/ready", "/openapi.json")
_MODEL_PATH = r"/v2/models/([\w.-]{1,64})(?:/versions/([1-9][0-9]{0,8})(?:/|$))?"
_QUERY_PATH = r"/v2/models/[^/]+(/versions/[^/]+)?/infer"
_MAX_JSON_BYTES = 2**16
_MAX_LIST_BYTES = 2**23  # the checksums of 100,000 shards
_BODY_LIMITS = {
    _QUERY_PATH: MAX_QUERY_BYTES,
    r"/v1/models/[^/]+/weights(/[^/]+)?": MAX_WEIGHTS_BYTES,
    r"/v1/models/[^/]+/shards/[^/]+": MAX_SHARD_BYTES,
    r"/v1/models/[^/]+/(contents|rotation)": _MAX_LIST_BYTES,
}
_REACH = {
    "query": ("/v2(/.*)?", "An invitation's token can only query."),
    "metrics": ("/metrics", "This token can only read /metrics."),
}
_LEAST_QUERY_BYTES = 2**16  # so that tiny queries can't queue without bound either
_SILENCE_SECONDS = 60
_SLOWEST_BYTES_PER_SECOND = 10_000
_LONGEST_QUERY_SECONDS = 300
_RECHECK_SECONDS = 2


class Gate:
    def __init__(
        self, app: ASGIApp, database: Database, engine: Engine, settings: Settings
    ) -> None:
        self._app, self._database, self._engine = app, database, engine
        self._rates = RateLimit(settings.requests_per_second)
        self._room = _Room(settings.queue_mb * MIB)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _OPEN_PATHS:
            return await self._app(scope, receive, send)
        path, headers = scope["path"], Headers(scope=scope)
        limits = (size for pattern, size in _BODY_LIMITS.items() if re.fullmatch(pattern, path))
        limit = next(limits, _MAX_JSON_BYTES)
        name, number = named.groups() if (named := re.match(_MODEL_PATH, path)) else ("", None)
        asked = (headers.get("authorization", ""), name, int(number) if number else None)

        async def check() -> Access:
            return await run_in_threadpool(authenticate, self._database, *asked)

        with ExitStack() as held:
            try:
                token = (access := await check()).token
                self._rates.admit(token.id)
                if token.kind in _REACH and not re.fullmatch(_REACH[token.kind][0], path):
                    raise ForbiddenError(_REACH[token.kind][1], "Use an owner token.")
                if int(headers.get("content-length", 0)) > limit:
                    raise _too_large(limit)
                charge = None
                if re.fullmatch(_QUERY_PATH, path):
                    self._engine.check_room(token.owner_id)
                    charge = held.enter_context(self._room.taken(token.owner_id))
            except Exception as error:
                return await explain(error)(scope, receive, send)
            scope.setdefault("state", {})["access"] = access
            await self._app(scope, _bounded(receive, limit, check, charge), send)


class _Room:
    """The memory for queries. Each is charged as it arrives, so a promise of bytes takes none."""

    def __init__(self, size: int) -> None:
        self._size, self._held = size, Counter[str]()  # by owner

    @contextmanager
    def taken(self, owner: str) -> Iterator[Callable[[int], None]]:
        """Owners share it equally, and each has room for one query of any size."""
        own = 0

        def charge(size: int) -> None:
            nonlocal own
            if self._held[owner] > own and self._held[owner] + size > self._size / len(self._held):
                raise BusyError("The server has too many queries waiting.", "Try again shortly.")
            self._held[owner] += size
            own += size

        try:
            charge(_LEAST_QUERY_BYTES)
            yield charge
        finally:
            self._held -= Counter({owner: own})


def _bounded(
    receive: Receive,
    limit: int,
    check_token: Callable[[], Awaitable[object]],
    charge: Callable[[int], None] | None,
) -> Receive:
    """It raises HTTPException, because FastAPI would turn any other into a 400."""
    received, complete = 0, False
    started = checked = time.monotonic()

    async def receive_within_bounds() -> Message:
        nonlocal received, complete, checked
        if complete:
            return await receive()
        allowed = _SILENCE_SECONDS + received / _SLOWEST_BYTES_PER_SECOND
        left = (
            started + min(allowed, _LONGEST_QUERY_SECONDS if charge else allowed) - time.monotonic()
        )
        try:
            async with asyncio.timeout(min(left, _SILENCE_SECONDS)):
                message = await receive()
            received += (size := len(message.get("body", b"")))
            complete = not message.get("more_body")
            if received > limit:
                raise _too_large(limit)
            if charge:
                charge(size)
            if time.monotonic() > checked + _RECHECK_SECONDS:  # it may have been revoked since
                await check_token()
                checked = time.monotonic()
        except TimeoutError:
            raise HTTPException(408, "The body arrives too slowly.") from None
        except RefusedError as refusal:
            raise HTTPException(refusal.status) from refusal
        return message

    return receive_within_bounds


def _too_large(limit: int) -> TooLargeError:
    cause = f"The body is over this route's limit of {limit:,} bytes."
    return TooLargeError(cause, "Send less at a time.")
