"""Request ids, the request log and Prometheus metrics. None holds a model's or owner's name."""

import logging
import re
import time
from http import HTTPMethod

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Counter, Gauge, Histogram, generate_latest
from sqlalchemy import func, select
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from veilvit_server.api.dependencies import TheEngine
from veilvit_server.logs import request_id
from veilvit_server.store.owners import FIRST_OWNER
from veilvit_server.store.tables import Job, Owner, new_id
from veilvit_shared.errors import ForbiddenError
from veilvit_shared.protocol.messages import JOB_STATES

IMAGES = Counter("veilvit_images", "Images classified")
_REQUESTS = Counter("veilvit_requests", "Requests", ["method", "route", "status"])
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_SECONDS = Histogram("veilvit_request_seconds", "Time to answer", ["route"], buckets=_BUCKETS)
_WAITING = Gauge("veilvit_waiting_images", "Images in the queue")
_MODEL_BYTES = Gauge("veilvit_loaded_model_bytes", "The memory that loaded models count as")
_JOBS = Gauge("veilvit_jobs", "Each model's latest job, on all replicas", ["state"])
_log = logging.getLogger("veilvit.requests")

router = APIRouter()


@router.get("/metrics")
def metrics(request: Request, engine: TheEngine) -> Response:
    with request.app.state.files.database.reading() as session:
        if session.get_one(Owner, request.state.access.token.owner_id).name != FIRST_OWNER:
            raise ForbiddenError("Metrics are for the server's operator.")
        jobs = dict(session.execute(select(Job.state, func.count()).group_by(Job.state)).all())
    for state in JOB_STATES:
        _JOBS.labels(state).set(jobs.get(state, 0))
    _WAITING.set(engine.waiting_images)
    _MODEL_BYTES.set(engine.models.size)
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)


class Monitor:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        identifier = given if re.fullmatch(r"[\w.-]{1,64}", given, re.ASCII) else new_id()
        request_id.set(identifier)
        status, started = 500, time.perf_counter()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", identifier.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            seconds = time.perf_counter() - started
            route = getattr(scope.get("route"), "path", "none")
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
            _REQUESTS.labels(method, route, status).inc()
            _SECONDS.labels(route).observe(seconds)
            facts = {"method": method, "route": route, "status": status}
            _log.info("Request", extra=facts | {"milliseconds": round(1000 * seconds, 1)})
