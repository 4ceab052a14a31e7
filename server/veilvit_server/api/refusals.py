"""How errors leave the server."""

import errno
import logging

from fastapi.exceptions import RequestValidationError
from sqlalchemy import exc
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from veilvit_server.store.storage import BucketError
from veilvit_shared.errors import STATUS_HEADERS, BusyError, DiskFullError, RefusedError
from veilvit_shared.protocol.messages import ErrorReply

EXPLAINED = (
    RefusedError,
    RequestValidationError,
    HTTPException,
    ClientDisconnect,
    exc.SQLAlchemyError,
    OSError,
    Exception,
)
_log = logging.getLogger("veilvit.server")


def explain(error: Exception) -> JSONResponse:
    match error:
        case exc.OperationalError() | exc.TimeoutError() | BucketError():
            _log.error("Can't use the database or bucket: %s", getattr(error, "orig", error))
            return explain(BusyError("The server can't use its storage.", "Try again shortly."))
        case RefusedError():
            return _response(error.status, error.code, error.message, error.hint)
        case RequestValidationError():
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"]))
            return explain(RefusedError(f"Bad request: {place}: {problem['msg']}."))
        case HTTPException(__cause__=RefusedError() as refusal):
            return explain(refusal)
        case HTTPException(status_code=status):
            response = _response(status, RefusedError.code, error.detail)
            response.headers.update(error.headers or {})
            return response
        case ClientDisconnect():
            return explain(RefusedError("The request was cut off."))
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            _log.error("The disk is full")
            return explain(DiskFullError("The server's disk is full.", "Tell its operator."))
        case _:
            _log.error("A request failed", exc_info=error)
            cause = getattr(error, "strerror", None) or type(error).__name__
            hint = "Its operator will find more in the log."
            return _response(500, "server_error", f"The server failed: {cause}.", hint)


def _response(status: int, code: str, message: str, hint: str = "") -> JSONResponse:
    text = message[:2000].encode(errors="replace").decode()  # it may quote half a surrogate pair
    reply = ErrorReply(error=text, hint=hint, code=code)
    return JSONResponse(reply.model_dump(), status, STATUS_HEADERS.get(status))
