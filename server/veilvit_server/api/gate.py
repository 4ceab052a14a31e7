"""The gate that every request passes before its body is read: its token, rate and size."""

import asyncio
import re
import time
from collections import Counter

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from veilvit_server.api.refusals import explain
from veilvit_server.settings import MIB, Settings
from veilvit_server.store.database import Database
from veilvit_server.store.owners import authenticate
from veilvit_server.store.tables import Token
from veilvit_shared.errors import BusyError, ForbiddenError, RateError, TooLargeError
from veilvit_shared.protocol.inference import MAX_QUERY_BYTES
from veilvit_shared.protocol.messages import MAX_SHARD_BYTES, MAX_WEIGHTS_BYTES

_OPEN_PATHS = ("/v2/health/live", "/v2/health/ready", "/openapi.json")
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


class Gate:
    def __init__(self, app: ASGIApp, database: Database, settings: Settings) -> None:
        self._app, self._database, self._settings = app, database, settings
        self._queued_bytes = Counter[str]()  # by owner
        self._allowances: dict[str, tuple[float, float]] = {}  # by token: requests left, and when

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _OPEN_PATHS:
            return await self._app(scope, receive, send)
        path, headers = scope["path"], Headers(scope=scope)
        limits = (size for pattern, size in _BODY_LIMITS.items() if re.fullmatch(pattern, path))
        limit = next(limits, _MAX_JSON_BYTES)
        is_query = re.fullmatch(_QUERY_PATH, path) is not None
        try:
            authorization = headers.get("authorization", "")
            token = await run_in_threadpool(authenticate, self._database, authorization)
            self._admit(token, path)
            size = int(headers.get("content-length", limit * ("transfer-encoding" in headers)))
            if size > limit:
                raise TooLargeError(_too_large(limit), "Send less at a time.")
            held = self._hold(token.owner_id, size) if is_query else 0
        except Exception as error:
            return await explain(error)(scope, receive, send)
        scope.setdefault("state", {})["token"] = token
        try:
            await self._app(scope, _bounded(receive, limit), send)
        finally:
            self._queued_bytes[token.owner_id] -= held

    def _admit(self, token: Token, path: str) -> None:
        now, rate = time.monotonic(), self._settings.requests_per_second
        burst = max(2 * rate, 1)
        left, then = self._allowances.get(token.id, (burst, now))
        left = min(left + rate * (now - then), burst)
        if left < 1:
            raise RateError(f"This token is limited to {rate:g} requests a second.", "Slow down.")
        self._allowances[token.id] = left - 1, now
        if token.kind in _REACH and not re.fullmatch(_REACH[token.kind][0], path):
            raise ForbiddenError(_REACH[token.kind][1], "Use an owner token.")

    def _hold(self, owner: str, size: int) -> int:
        """Take room in the queue. Each owner has room for one query, so none is shut out."""
        size, queued = max(size, _LEAST_QUERY_BYTES), self._queued_bytes
        if queued[owner] and queued.total() + size > self._settings.queue_mb * MIB:
            raise BusyError("The server has too many queries waiting.", "Try again shortly.")
        queued[owner] += size
        return size


def _bounded(receive: Receive, limit: int) -> Receive:
    """It raises HTTPException, because FastAPI would turn any other into a 400."""
    received, complete, started = 0, False, time.monotonic()

    async def receive_within_bounds() -> Message:
        nonlocal received, complete
        if complete:
            return await receive()
        left = started + _SILENCE_SECONDS + received / _SLOWEST_BYTES_PER_SECOND - time.monotonic()
        try:
            async with asyncio.timeout(min(left, _SILENCE_SECONDS)):
                message = await receive()
        except TimeoutError:
            raise HTTPException(408, "The body arrives too slowly.") from None
        received += len(message.get("body", b""))
        complete = not message.get("more_body")
        if received > limit:
            raise HTTPException(TooLargeError.status, _too_large(limit))
        return message

    return receive_within_bounds


def _too_large(limit: int) -> str:
    return f"The body is over this route's limit of {limit:,} bytes."
