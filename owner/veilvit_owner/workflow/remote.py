"""The server's management API, as typed calls."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

from veilvit_owner.data.photo_files import digest
from veilvit_shared.errors import NotFoundError
from veilvit_shared.protocol import messages
from veilvit_shared.protocol.connection import Connection, Request
from veilvit_shared.protocol.messages import ModelInfo

_CHUNK_BYTES = 2**20


class Remote:
    def __init__(self, connection: Connection, expected: dict[str, str] | None = None) -> None:
        self.connection, self._call, self._send = connection, connection.call, connection.send
        self._expected = expected or {}

    def under_key(self, key_id: str) -> "Remote":
        """One whose requests are refused once the model has another key."""
        return Remote(self.connection, {messages.KEY_HEADER: key_id})

    def at(self, model: ModelInfo) -> "Remote":
        """One whose requests are refused once the model has another key, or other photos."""
        key, revision = model.key_id, str(model.revision)
        return Remote(
            self.connection, {messages.KEY_HEADER: key, messages.REVISION_HEADER: revision}
        )

    def models(self) -> list[ModelInfo]:
        return self._call(Request("GET", "/v1/models"), messages.ModelList).models

    def describe(self, name: str) -> ModelInfo:
        return self._call(self._on("GET", name), ModelInfo)

    def find(self, name: str) -> ModelInfo | None:
        try:
            return self.describe(name)
        except NotFoundError:
            return None

    def create(self, name: str, request: messages.ModelRequest) -> ModelInfo:
        return self._call(self._on("PUT", name), ModelInfo, request)

    def contents(self, name: str) -> messages.Contents:
        return self._call(self._on("GET", name, "/contents"), messages.Contents)

    def change_contents(self, name: str, request: messages.ContentsRequest) -> ModelInfo:
        return self._call(self._on("PUT", name, "/contents"), ModelInfo, request)

    def upload_base(self, name: str, weights: bytes, report: Callable[[float], None]) -> None:
        self._upload(name, "/weights", weights, {messages.CHECKSUM_HEADER: digest(weights)}, report)

    def stage_weights(self, name: str, checksum: str, weights: bytes, classes: int) -> None:
        self._upload(name, f"/weights/{checksum}?classes={classes:d}", weights, {})

    def stage_shard(self, name: str, checksum: str, shard: bytes) -> None:
        self._upload(name, f"/shards/{checksum}", shard, {})

    def edit_shard(self, name: str, checksum: str, labels: list[int | None]) -> str:
        request, edit = (
            self._on("POST", name, f"/shards/{checksum}/edits"),
            messages.ShardEdit(labels=labels),
        )
        return self._call(request, messages.StoredFile, edit).checksum

    def download_shard(self, name: str, checksum: str) -> bytes:
        return self._send(self._on("GET", name, f"/shards/{checksum}"))[0]

    def download_weights(self, name: str, version: int, sink: IO[bytes], limit: int) -> None:
        place = f"/weights?version={version:d}"
        self.connection.stream(self._on("GET", name, place), sink, limit)

    def cancel(self, name: str) -> ModelInfo:
        return self._call(self._on("POST", name, "/cancel", repeatable=False), ModelInfo)

    def serve(self, name: str, version: int) -> ModelInfo:
        choice = messages.ServeRequest(version=version)
        return self._call(self._on("PUT", name, "/served"), ModelInfo, choice)

    def rotate(self, name: str, swap: messages.RotationRequest) -> ModelInfo:
        return self._call(self._on("POST", name, "/rotation", repeatable=False), ModelInfo, swap)

    def invite(self, name: str, seconds: float | None) -> messages.IssuedToken:
        request = self._on("POST", name, "/invitations", repeatable=False)
        return self._call(
            request, messages.IssuedToken, messages.InvitationRequest(seconds=seconds)
        )

    def invitations(self, name: str) -> list[messages.InvitationInfo]:
        return self._call(
            self._on("GET", name, "/invitations"), messages.InvitationList
        ).invitations

    def revoke(self, name: str, invitation: str) -> None:
        self._send(self._on("DELETE", name, f"/invitations/{invitation}", repeatable=False))

    def delete(self, name: str) -> None:
        self._send(self._on("DELETE", name, repeatable=False))

    def _upload(
        self,
        name: str,
        place: str,
        content: bytes,
        headers: dict[str, str],
        report: Callable[[float], None] | None = None,
    ) -> None:
        headers = headers | self._expected | {"Content-Length": str(len(content))}
        self._send(
            self._on("PUT", name, place)._replace(content=_Chunks(content, report), headers=headers)
        )

    def _on(self, method: str, model: str, place: str = "", *, repeatable: bool = True) -> Request:
        path = f"/v1/models/{messages.checked_name(model)}{place}"
        return Request(method, path, headers=self._expected, repeatable=repeatable)


@dataclass
class _Chunks:
    content: bytes
    report: Callable[[float], None] | None

    def __iter__(self) -> Iterator[bytes]:
        for start in range(0, len(self.content), _CHUNK_BYTES):
            yield self.content[start : start + _CHUNK_BYTES]
            if self.report:
                self.report(min((start + _CHUNK_BYTES) / len(self.content), 1))
