"""Query a veilvit model. Photos are encrypted here, and torch is not needed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from veilvit_shared import errors
from veilvit_shared.errors import *  # noqa: F403

if TYPE_CHECKING:
    from veilvit_client.async_client import AsyncClient
    from veilvit_client.client import Client, Prediction, Score
    from veilvit_shared.cipher.invitation import Invitation
    from veilvit_shared.photos.reading import Photo

__all__ = ["AsyncClient", "Client", "Invitation", "Photo", "Prediction", "Score"]
__all__ += errors.__all__


def __getattr__(name: str) -> Any:
    # Loaded late, so that the command can first make loading quick.
    if name not in __all__:
        raise AttributeError(name)
    module = "async_client" if name == "AsyncClient" else "client"
    return getattr(import_module(f"veilvit_client.{module}"), name)
