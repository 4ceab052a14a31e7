"""Encrypts photos, sends them and names the answers."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from veilvit_shared.cipher.invitation import Invitation
from veilvit_shared.cipher.tiling import Pixels
from veilvit_shared.errors import InputError, PhotoError
from veilvit_shared.parallel import in_parallel
from veilvit_shared.photos.reading import Photo, encrypt_photo, read_each
from veilvit_shared.protocol import inference
from veilvit_shared.protocol.connection import Connection, Request

_BATCH_IMAGES = 16


@dataclass(frozen=True)
class Score:
    label: str
    confidence: float


@dataclass(frozen=True)
class Prediction:
    label: str
    confidence: float
    top: list[Score]


class Client:
    """Queries the one model that an invitation is for."""

    def __init__(self, invitation: Invitation | str | Path, *, allow_http: bool = False) -> None:
        if not isinstance(invitation, Invitation):
            invitation = Invitation.load(invitation)
        self.invitation = invitation
        self._connection = Connection(
            invitation.server,
            invitation.token,
            allow_http=allow_http,
            authority=invitation.authority,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def encrypt(self, photo: Photo) -> Pixels:
        """Exactly what would be sent for a photo: (tiles, values)."""
        return encrypt_photo(self.invitation.cipher, photo)

    def predict(self, photo: Photo, *, top: int = 3) -> Prediction:
        return self.name(self.logits(self.encrypt(photo)[None])[0], top)

    def predict_many(
        self, photos: Iterable[Photo], *, top: int = 3
    ) -> Iterator[Prediction | PhotoError]:
        """One result for each photo, in order. An unreadable photo yields its error."""
        return self.predict_encrypted(read_each(self.encrypt, photos), top=top)

    def predict_encrypted(
        self, encrypted: Iterable[Pixels | PhotoError], *, top: int = 3
    ) -> Iterator[Prediction | PhotoError]:
        """The same for what `encrypt` gave. Two batches are under way, so no side waits."""

        def ask(batch: list[Pixels | PhotoError]) -> list[Prediction | PhotoError]:
            readable = [tiles for tiles in batch if not isinstance(tiles, PhotoError)]
            rows = iter(self.logits(np.stack(readable)) if readable else ())
            return [t if isinstance(t, PhotoError) else self.name(next(rows), top) for t in batch]

        remaining = iter(encrypted)
        batches = iter(lambda: list(itertools.islice(remaining, _BATCH_IMAGES)), [])
        return itertools.chain.from_iterable(in_parallel(ask, batches, threads=2))

    def logits(self, tiles: Pixels) -> NDArray[np.float32]:
        """Scores for encrypted (images, tiles, values), in the order of `invitation.classes`."""
        if tiles.dtype != np.uint8:
            raise InputError(
                f"Tiles must be uint8, not {tiles.dtype}.", "Make them with `encrypt`."
            )
        path = f"/v2/models/{self.invitation.model}/infer"
        query = inference.encode_query(tiles, self.invitation.key_id)
        body, headers = self._connection.send(Request("POST", path, *query))
        try:
            json_length = headers.get(inference.JSON_LENGTH_HEADER)
            answer, binary = inference.split_body(body, json_length, inference.Answer)
            logits = inference.read_tensor(answer.outputs[0], binary, "logits", "FP32")
            if logits.shape != (len(tiles), len(self.invitation.classes)):
                raise ValueError(f"the scores have shape {logits.shape}")
            if not np.isfinite(logits).all():
                raise ValueError("the scores are not finite numbers")
        except ValueError as error:
            raise self._connection.bad_reply(str(error)) from None
        return logits

    def name(self, logits: NDArray[np.float32], top: int = 3) -> Prediction:
        """One row of `logits`, as classes and confidences."""
        odds = np.exp(logits.astype(np.float64) - logits.max())
        shares = odds / odds.sum()
        ranked = np.argsort(-shares, kind="stable")[: max(top, 1)]
        scores = [Score(self.invitation.classes[i], float(shares[i])) for i in ranked]
        return Prediction(scores[0].label, scores[0].confidence, scores)
