"""What routes are handed."""

import re
from typing import Annotated

from fastapi import Depends, Path, Request

from veilvit_server.serving.engine import Engine
from veilvit_server.store.catalogue import Catalogue, Expected
from veilvit_shared.errors import RefusedError, RevisionError
from veilvit_shared.protocol.messages import KEY_HEADER, NAME_PATTERN, REVISION_HEADER


async def _catalogue(request: Request) -> Catalogue:
    state, revision = request.app.state, request.headers.get(REVISION_HEADER)
    if revision is not None and not re.fullmatch("[0-9]{1,10}", revision):
        raise RefusedError(f"{REVISION_HEADER} must be a whole number.")
    expected = Expected(request.headers.get(KEY_HEADER), int(revision) if revision else None)
    return Catalogue(state.files, state.settings, request.state.access.token.owner_id, expected)


async def _guarded_catalogue(request: Request) -> Catalogue:
    catalogue = await _catalogue(request)
    if None in catalogue.expected:
        raise RevisionError(
            "This write does not name the key and the revision that it was made for.",
            f"Upgrade veilvit, or send {KEY_HEADER} and {REVISION_HEADER}.",
        )
    return catalogue


async def _engine(request: Request) -> Engine:
    return request.app.state.engine


Name = Annotated[str, Path(pattern=NAME_PATTERN)]
OwnCatalogue = Annotated[Catalogue, Depends(_catalogue)]
GuardedCatalogue = Annotated[Catalogue, Depends(_guarded_catalogue)]
TheEngine = Annotated[Engine, Depends(_engine)]
