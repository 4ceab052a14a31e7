"""The gate that every request passes before its body is read: its token, then its size."""

import re

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from veilvit_server.database import Database
from veilvit_server.tokens import authenticate
from veilvit_shared.errors import ForbiddenError, RefusedError, TooLargeError
from veilvit_shared.inference import MAX_QUERY_BYTES
from veilvit_shared.messages import MAX_SHARD_BYTES, MAX_WEIGHTS_BYTES, ErrorReply

_OPEN_PATHS = ("/v2/health/live", "/v2/health/ready", "/openapi.json")
_MAX_JSON_BYTES = 2**16
_BODY_LIMITS = {
    r"/v2/models/[^/]+/infer": MAX_QUERY_BYTES,
    r"/v1/models/[^/]+/weights": MAX_WEIGHTS_BYTES,
    r"/v1/models/[^/]+/shards/.+": MAX_SHARD_BYTES,
}
_STATUS_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def error_response(status: int, code: str, message: str, hint: str = "") -> JSONResponse:
    reply = ErrorReply(error=message[:2000], hint=hint, code=code)
    return JSONResponse(reply.model_dump(), status, _STATUS_HEADERS.get(status))


def refusal_response(error: RefusedError) -> JSONResponse:
    return error_response(error.status, error.code, error.message, error.hint)


class Gate:
    def __init__(self, app: ASGIApp, database: Database) -> None:
        self._app, self._database = app, database

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _OPEN_PATHS:
            return await self._app(scope, receive, send)
        path, headers = scope["path"], Headers(scope=scope)
        limits = (size for pattern, size in _BODY_LIMITS.items() if re.fullmatch(pattern, path))
        limit = next(limits, _MAX_JSON_BYTES)
        too_large = f"The body is over this route's limit of {limit:,} bytes."
        try:
            authorization = headers.get("authorization", "")
            token = await run_in_threadpool(authenticate, self._database, authorization)
            if token.model_name and not re.match("/v2(/|$)", path):
                raise ForbiddenError("An invitation's token can only query.", "Use an owner token.")
            if int(headers.get("content-length", 0)) > limit:
                raise TooLargeError(too_large, "Send less at a time.")
        except RefusedError as error:
            return await refusal_response(error)(scope, receive, send)
        scope.setdefault("state", {})["token"] = token
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:  # FastAPI would turn any other exception into a 400
                raise HTTPException(TooLargeError.status, too_large)
            return message

        await self._app(scope, receive_within_limit, send)
