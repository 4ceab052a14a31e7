"""The gateway's routes. It serves the page too, since one from the server could steal the key."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib import metadata, resources
from pathlib import PurePosixPath
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from veilvit_client.client import Client, Prediction
from veilvit_client.output import csv_header, csv_line
from veilvit_shared import errors
from veilvit_shared.listening import NO_OUTSIDE_CONTACT
from veilvit_shared.photos.finding import is_clutter, is_photo
from veilvit_shared.photos.pictures import data_url
from veilvit_shared.photos.reading import read_for
from veilvit_shared.protocol.messages import MAX_CLASSES
from veilvit_shared.rates import RateLimit

MAX_PHOTO_BYTES = 64 * 2**20
MOST_REQUESTS = 32  # under way
REQUESTS_PER_SECOND = 200
_AT_A_TIME = 8  # that are decoded or wait for the server
_BODY_SECONDS = 120
_PAGE_TOP = 5
_POLICY = (
    "default-src 'none'; img-src data:; connect-src 'self'; script-src 'nonce-{0}'; "
    "style-src 'nonce-{0}'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_FILE = {"type": "string", "format": "binary"}
_BODY = {
    "required": True,
    "content": {
        "application/octet-stream": {"schema": _FILE},
        "multipart/form-data": {"schema": {"type": "object", "properties": {"photo": _FILE}}},
    },
}
_Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def create_app(client: Client, token: str) -> FastAPI:
    app = FastAPI(
        title="veilvit gateway", version=metadata.version("veilvit"), **NO_OUTSIDE_CONTACT
    )
    load, invitation = _Load(), client.invitation
    page_top = min(_PAGE_TOP, len(invitation.classes))

    async def admit(given: _Credentials) -> None:
        if not secrets.compare_digest(given.credentials.encode() if given else b"", token.encode()):
            raise _WrongTokenError(
                "The gateway does not accept this token.",
                "Use the one that it printed at its start.",
            )
        load.rate.admit("all")

    guarded = APIRouter(dependencies=[Depends(admit)])

    @guarded.post(
        "/predict",
        openapi_extra={"requestBody": _BODY},
        response_model=None,
        responses={200: {"model": Prediction}},
    )
    async def predict(
        request: Request, top: Annotated[int, Query(ge=1, le=MAX_CLASSES)] = 3
    ) -> JSONResponse:
        """Classify one photo, which is the body or else the one file of a form."""
        with load.counted():
            file, photo = await _photo_in(request)
            async with load.turns:
                answer = await run_in_threadpool(client.predict, photo, top=top)
        return JSONResponse({"file": file, **asdict(answer)})

    @guarded.post("/page/predict", include_in_schema=False)
    async def predict_for_the_page(request: Request) -> JSONResponse:
        with load.counted():
            file, photo = await _photo_in(request)
            async with load.turns:
                return JSONResponse(
                    await run_in_threadpool(_shown, client, file or "", photo, page_top)
                )

    @guarded.get("/page/about", include_in_schema=False)
    async def about() -> dict[str, Any]:
        return {
            "model": invitation.model,
            "server": invitation.server,
            "scheme": invitation.cipher.tiling.scheme,
            "csv": csv_header(page_top),
            "most_bytes": MAX_PHOTO_BYTES,
        }

    @app.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        text = resources.files(__package__).joinpath("page.html").read_text("utf-8")
        nonce = secrets.token_hex(16)
        headers = {"Content-Security-Policy": _POLICY.format(nonce), "Cache-Control": "no-store"}
        return HTMLResponse(text.replace("NONCE", nonce), headers=headers)

    app.include_router(guarded)
    for kind in (errors.VeilvitError, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(kind, _explain)
    return app


class _WrongTokenError(errors.RefusedError):
    status, code = 401, "bad_token"


class _Load:
    def __init__(self) -> None:
        self.rate, self.turns = RateLimit(REQUESTS_PER_SECOND), asyncio.Semaphore(_AT_A_TIME)
        self._under_way = 0

    @contextmanager
    def counted(self) -> Iterator[None]:
        if self._under_way >= MOST_REQUESTS:
            raise errors.BusyError("The gateway has too many photos waiting.", "Try again shortly.")
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1


async def _photo_in(request: Request) -> tuple[str | None, bytes]:
    """Its name, if it has one, and its content."""
    too_large = errors.TooLargeError(
        f"The photo is over the limit of {MAX_PHOTO_BYTES // 2**20} MiB.",
        "Save it smaller, or use `veilvit-client predict`.",
    )

    async def chunks() -> AsyncGenerator[bytes, None]:
        size = 0
        async for chunk in request.stream():
            if (size := size + len(chunk)) > MAX_PHOTO_BYTES:
                raise too_large
            yield chunk

    if int(request.headers.get("content-length", 0)) > MAX_PHOTO_BYTES:
        raise too_large
    hint = "Send one photo, as the body or as the one file of a form."
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            if not request.headers.get("content-type", "").lower().startswith("multipart/"):
                return None, b"".join([chunk async for chunk in chunks()])
            parser = MultiPartParser(request.headers, chunks(), max_files=1, max_fields=16)
            parser.spool_max_size = MAX_PHOTO_BYTES  # so that no plain photo is written to disk
            form = await parser.parse()
    except TimeoutError:
        raise errors.RefusedError("The photo arrives too slowly.", "Send it again.") from None
    except (MultiPartException, ValueError) as error:
        raise errors.RefusedError(f"The form can't be read: {error}", hint) from None
    for value in form.values():
        if isinstance(value, UploadFile):
            return value.filename, await value.read()
    raise errors.RefusedError("The form holds no file.", hint)


def _shown(client: Client, file: str, photo: bytes, top: int) -> dict[str, Any]:
    """An answer with its pictures, or why a file has none. A folder's other files are skipped."""
    *folders, name = PurePosixPath(file or "photo").parts
    if folders and (not is_photo(name) or any(map(is_clutter, folders))):
        return {"skipped": True}
    tiling, started = client.invitation.cipher.tiling, time.perf_counter()
    try:
        tiles = client.encrypt(pixels := read_for(tiling, photo))[None]
    except errors.PhotoError as error:
        return {"error": str(error), "csv": csv_line(file, error, top)}
    encrypted = time.perf_counter()
    [prediction] = client.predict_encrypted(tiles, top=top)
    return {
        **asdict(prediction),
        "csv": csv_line(file, prediction, top),
        "server_seconds": time.perf_counter() - encrypted,
        "local_seconds": encrypted - started,
        "sent_bytes": tiles.nbytes,
        "photo": data_url(pixels),
        "sent": data_url(tiling.paste(tiles)[0]),
    }


async def _explain(_request: Request, error: Exception) -> JSONResponse:
    match error:
        case errors.PhotoError():
            status, code = 422, "bad_photo"
        case errors.TokenError() | errors.KeyMismatchError():  # the server's, of the invitation
            status, code = 403, "bad_invitation"
        case errors.RefusedError():
            status, code = error.status, error.code
        case errors.UnreachableError():
            status, code = 503, "unreachable"
        case errors.VeilvitError():
            status, code = 502, "failed"
        case _:
            hint = f"Send it whole, with any `top` from 1 to {MAX_CLASSES}."
            return await _explain(_request, errors.RefusedError("The request can't be read.", hint))
    reply = {"error": error.message, "hint": error.hint, "code": code}
    return JSONResponse(reply, status, errors.STATUS_HEADERS.get(status))
