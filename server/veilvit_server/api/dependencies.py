"""What routes are handed."""

from typing import Annotated

from fastapi import Depends, Path, Request

from veilvit_server.serving.engine import Engine
from veilvit_server.store.catalogue import Catalogue
from veilvit_shared.protocol.messages import NAME_PATTERN


async def _catalogue(request: Request) -> Catalogue:
    state = request.app.state
    return Catalogue(state.files, state.settings, request.state.token.owner_id)


async def _engine(request: Request) -> Engine:
    return request.app.state.engine


Name = Annotated[str, Path(pattern=NAME_PATTERN)]
OwnCatalogue = Annotated[Catalogue, Depends(_catalogue)]
TheEngine = Annotated[Engine, Depends(_engine)]
