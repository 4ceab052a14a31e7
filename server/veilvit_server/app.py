"""The FastAPI application, and how errors leave it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from veilvit_server import inference_routes, management_routes
from veilvit_server.database import Database
from veilvit_server.engine import Engine
from veilvit_server.gate import Gate, error_response, refusal_response
from veilvit_server.settings import Settings
from veilvit_server.storage import Storage
from veilvit_shared.errors import RefusedError, TooLargeError


def create_app(settings: Settings, database: Database) -> FastAPI:
    app = FastAPI(
        title="veilvit",
        version=version("veilvit"),
        lifespan=_lifespan,
        docs_url=None,  # these two pages load scripts from other sites
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.database = database
    app.state.storage = Storage(settings.data)
    app.state.engine = Engine(app.state.storage, settings)
    app.add_middleware(Gate, database=database)
    app.include_router(management_routes.router)
    app.include_router(inference_routes.router)
    for kind in (RefusedError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    answering = asyncio.create_task(app.state.engine.run())
    yield
    answering.cancel()


async def _explain(_request: Request, error: Exception) -> Response:
    match error:
        case RefusedError():
            return refusal_response(error)
        case RequestValidationError():
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"]))
            return refusal_response(RefusedError(f"Bad request: {place}: {problem['msg']}."))
        case HTTPException(status_code=status):
            code = TooLargeError.code if status == TooLargeError.status else RefusedError.code
            response = error_response(status, code, error.detail)
            response.headers.update(error.headers or {})
            return response
        case ClientDisconnect():
            return refusal_response(RefusedError("The request was cut off."))
        case _:
            cause = getattr(error, "strerror", None) or type(error).__name__
            hint = "Its operator will find more in the log."
            return error_response(500, "server_error", f"The server failed: {cause}.", hint)
