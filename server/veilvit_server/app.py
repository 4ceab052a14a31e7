"""The FastAPI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI, Request, Response

from veilvit_server import (
    file_routes,
    inference_routes,
    invitation_routes,
    model_routes,
    monitoring,
)
from veilvit_server.database import Database
from veilvit_server.engine import Engine
from veilvit_server.files import Files
from veilvit_server.gate import Gate
from veilvit_server.janitor import keep_tidy
from veilvit_server.refusals import EXPLAINED, explain
from veilvit_server.settings import Settings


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
    app.state.settings = settings
    app.state.files = Files(database, settings)
    app.state.engine = Engine(app.state.files.storage, settings)
    app.add_middleware(Gate, database=database, settings=settings)
    app.add_middleware(monitoring.Monitor)
    for routes in (inference_routes, model_routes, file_routes, invitation_routes, monitoring):
        app.include_router(routes.router)
    for kind in EXPLAINED:
        app.add_exception_handler(kind, _explain)
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    state = app.state
    tidying = asyncio.create_task(keep_tidy(state.files, state.engine.models, state.settings))
    yield
    tidying.cancel()
    state.engine.close()


async def _explain(_request: Request, error: Exception) -> Response:
    return explain(error)
