"""Encrypts photos, sends them and names the answers."""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from veilvit_shared.cipher.invitation import Invitation
from veilvit_shared.cipher.mosaic import Mosaic
from veilvit_shared.cipher.tiling import Pixels
from veilvit_shared.errors import InputError, KeyMismatchError, PhotoError, TokenError
from veilvit_shared.parallel import in_parallel
from veilvit_shared.photos.bursts import BurstGuard
from veilvit_shared.photos.reading import Photo, encrypt_photo, read_each, read_for
from veilvit_shared.protocol import inference
from veilvit_shared.protocol.connection import Connection, Request

_BATCH_IMAGES = 16
_NEW_INVITATION = "Ask the owner for a new invitation."


@dataclass(frozen=True)
class Score:
    label: str
    confidence: float


@dataclass(frozen=True)
class Prediction:
    label: str | None  # None if the photo is unfamiliar
    confidence: float  # of the top class
    top: list[Score]
    version: int | None = None  # of the model, if a server answered
    familiar: bool | None = None  # None if the version can't tell

    @classmethod
    def from_logits(
        cls,
        logits: NDArray[np.float32],
        classes: list[str],
        top: int,
        version: int | None = None,
        familiar: bool | None = None,
    ) -> Self:
        """For one row of `logits` in the order of `classes`, listing the `top` likeliest."""
        odds = np.exp(logits.astype(np.float64) - logits.max())
        ranked = np.argsort(-odds, kind="stable")[: max(top, 1)]
        shares = (odds / odds.sum()).tolist()
        scores = [Score(classes[number], shares[number]) for number in ranked]
        label = None if familiar is False else scores[0].label
        return cls(label, scores[0].confidence, scores, version, familiar)


class Client(AbstractContextManager["Client"]):
    """Queries the one model that `invitation`, or the file of that name, is for.

    It asks the served version, unless another `version` is named. While the server is away or
    busy, a query is tried again for `retry_seconds`, by default 90. With a `timeout`, each query
    ends within so many seconds, whatever the server does.

    In mosaic it remembers recent scenes in `home`, by default $VEILVIT_HOME or ~/.veilvit. Another
    shot of one is lined up with it, and where that can't be done it raises PhotoError.

    A bad invitation raises InputError, and so does plain HTTP beyond loopback without `allow_http`.
    A query raises TokenError or KeyMismatchError once the invitation has ended or lacks a new
    class, another RefusedError if the server refuses it, and otherwise UnreachableError or
    BadReplyError.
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
        if not isinstance(invitation, Invitation):
            invitation = Invitation.load(invitation)
        self.invitation = invitation
        chosen = "" if version is None else f"/versions/{version:d}"
        self._path = f"/v2/models/{invitation.model}{chosen}/infer"
        self._guard = None
        if invitation.guard_bursts and isinstance(invitation.cipher, Mosaic):
            folder = Path(home or os.environ.get("VEILVIT_HOME") or "~/.veilvit").expanduser()
            self._guard = BurstGuard(invitation.cipher, folder)
        self._connection = Connection(
            invitation.server,
            invitation.token,
            allow_http=allow_http,
            authority=invitation.authority,
            timeout=timeout,
            retry_seconds=retry_seconds,
        )

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection, as leaving a `with` block does."""
        self._connection.close()
        if self._guard:
            self._guard.recent.close()

    def encrypt(self, photo: Photo) -> Pixels:
        """Exactly what would be sent for `photo`: (tiles, values). It raises PhotoError."""
        if self._guard:
            return self._guard.encrypt(read_for(self.invitation.cipher.tiling, photo))
        return encrypt_photo(self.invitation.cipher, photo)

    def predict(self, photo: Photo, *, top: int = 3) -> Prediction:
        """Classify `photo`: a path, a file's bytes, a Pillow image, an array or a tensor.

        The answer lists the `top` likeliest classes. An unreadable photo raises PhotoError.
        """
        return self.predict_encrypted(self.encrypt(photo)[None], top=top)[0]

    def predict_many(
        self, photos: Iterable[Photo | PhotoError], *, top: int = 3
    ) -> Iterator[Prediction | PhotoError]:
        """The `top` classes for each of `photos`. An unreadable one yields its PhotoError."""
        if isinstance(photos, str | bytes) or not isinstance(photos, Iterable):
            raise InputError(
                f"`photos` is one {type(photos).__name__}.", "Pass a list, or call `predict`."
            )

        def ask(batch: list[Pixels | PhotoError]) -> list[Prediction | PhotoError]:
            readable = [tiles for tiles in batch if not isinstance(tiles, PhotoError)]
            answers = iter(self.predict_encrypted(np.stack(readable), top=top) if readable else ())
            return [tiles if isinstance(tiles, PhotoError) else next(answers) for tiles in batch]

        if self._guard:  # on one thread, so that the first shot stays first
            images = read_each(partial(read_for, self.invitation.cipher.tiling), photos)
            remaining = read_each(self._guard.encrypt, images, threads=1)
        else:
            remaining = read_each(self.encrypt, photos)
        batches = iter(lambda: list(itertools.islice(remaining, _BATCH_IMAGES)), [])
        return itertools.chain.from_iterable(in_parallel(ask, batches, threads=2))  # neither waits

    def logits(self, tiles: Pixels) -> NDArray[np.float32]:
        """Scores for up to 64 images' encrypted `tiles`, in the order of `invitation.classes`.

        A version from before a class was added has no score for that class.
        """
        return self._ask(tiles)[0]["logits"]

    def name(self, logits: NDArray[np.float32], top: int = 3) -> Prediction:
        """One row of `logits`, as the `top` classes and their confidences."""
        return Prediction.from_logits(logits, self.invitation.classes, top)

    def predict_encrypted(self, tiles: Pixels, *, top: int = 3) -> list[Prediction]:
        """The `top` classes for up to 64 images' encrypted `tiles`."""
        outputs, version = self._ask(tiles)
        known = "unfamiliarity" in outputs
        flags = (outputs["unfamiliarity"] <= 1).tolist() if known else [None] * len(tiles)
        return [
            Prediction.from_logits(row, self.invitation.classes, top, version, familiar)
            for row, familiar in zip(outputs["logits"], flags, strict=True)
        ]

    def _ask(self, tiles: Pixels) -> tuple[inference.Outputs, int | None]:
        if tiles.dtype != np.uint8:
            raise InputError(
                f"Tiles must be uint8, not {tiles.dtype}.", "Make them with `encrypt`."
            )
        query = inference.encode_query(tiles, self.invitation.key_id)
        try:
            body, headers = self._connection.send(Request("POST", self._path, *query))
        except TokenError as error:
            if self.invitation.id is None:  # the owner's own
                raise
            raise TokenError(error.message, _NEW_INVITATION) from None
        least = max(len(self.invitation.classes) - self.invitation.added_classes, 2)
        try:
            json_length = headers.get(inference.JSON_LENGTH_HEADER)
            answer, values = inference.split_body(body, json_length, inference.Answer)
            logits = (outputs := inference.read_outputs(answer, values))["logits"]
            if "unfamiliarity" in outputs and outputs["unfamiliarity"].shape != (len(tiles),):
                raise ValueError("it has no unfamiliarity for each image")
            if logits.ndim != 2 or len(logits) != len(tiles) or logits.shape[1] < least:
                raise ValueError(f"the scores have shape {logits.shape}")
            if not all(np.isfinite(each).all() for each in outputs.values()):
                raise ValueError("the scores are not finite numbers")
        except ValueError as error:
            raise self._connection.bad_reply(str(error)) from None
        if logits.shape[1] > len(self.invitation.classes):
            raise KeyMismatchError(
                f"Model {self.invitation.model!r} has classes that this invitation lacks.",
                _NEW_INVITATION,
            )
        return outputs, int(answer.model_version) if answer.model_version else None
