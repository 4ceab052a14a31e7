"""The FastAPI application."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response

from veilvit_server.api import file_routes, inference_routes, model_routes, monitoring
from veilvit_server.api.gate import Gate
from veilvit_server.api.refusals import EXPLAINED, explain
from veilvit_server.serving.engine import Engine
from veilvit_server.settings import Settings
from veilvit_server.store.database import Database
from veilvit_server.store.files import Files
from veilvit_shared.listening import NO_OUTSIDE_CONTACT


def create_app(settings: Settings, database: Database) -> FastAPI:
    app = FastAPI(
        title="veilvit", version=version("veilvit"), redirect_slashes=False, **NO_OUTSIDE_CONTACT
    )
    app.state.settings = settings
    app.state.files = Files(database, settings)
    app.state.engine = Engine(app.state.files.storage, settings)
    app.add_middleware(Gate, database=database, engine=app.state.engine, settings=settings)
    app.add_middleware(monitoring.Monitor)
    for routes in (inference_routes, model_routes, file_routes, monitoring):
        app.include_router(routes.router)
    for kind in EXPLAINED:
        app.add_exception_handler(kind, _explain)
    return app


async def _explain(_request: Request, error: Exception) -> Response:
    return explain(error)
