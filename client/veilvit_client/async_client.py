"""`Client` for asyncio."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from veilvit_client.client import Client, Prediction
from veilvit_shared.cipher.invitation import Invitation
from veilvit_shared.cipher.tiling import Pixels
from veilvit_shared.errors import PhotoError
from veilvit_shared.photos.reading import Photo


class AsyncClient(AbstractAsyncContextManager["AsyncClient"]):
    """A `Client` whose work is done on threads, since decoding a photo would stall the event loop.

    It takes the same arguments, and raises the same kinds of VeilvitError. Cancelling a call does
    not take back a query that is on its way.
    """

    def __init__(
        self,
        invitation: Invitation | str | Path,
        *,
        allow_http: bool = False,
        home: str | Path | None = None,
        version: int | None = None,
        timeout: float | None = None,
        retry_seconds: float | None = None,
    ) -> None:
        self._client = Client(
            invitation,
            allow_http=allow_http,
            home=home,
            version=version,
            timeout=timeout,
            retry_seconds=retry_seconds,
        )
        self.invitation = self._client.invitation

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connection, as leaving an `async with` block does."""
        await asyncio.to_thread(self._client.close)

    async def encrypt(self, photo: Photo) -> Pixels:
        """Exactly what would be sent for `photo`."""
        return await asyncio.to_thread(self._client.encrypt, photo)

    async def predict(self, photo: Photo, *, top: int = 3) -> Prediction:
        """The `top` classes of `photo`."""
        return await asyncio.to_thread(self._client.predict, photo, top=top)

    async def predict_many(
        self, photos: Iterable[Photo | PhotoError], *, top: int = 3
    ) -> AsyncIterator[Prediction | PhotoError]:
        """The `top` classes for each of `photos`, in order, or its PhotoError."""
        results = self._client.predict_many(photos, top=top)
        while (result := await asyncio.to_thread(next, results, None)) is not None:
            yield result

    async def logits(self, tiles: Pixels) -> NDArray[np.float32]:
        """Scores for up to 64 images' encrypted `tiles`."""
        return await asyncio.to_thread(self._client.logits, tiles)
