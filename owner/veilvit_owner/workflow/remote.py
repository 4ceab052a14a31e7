"""The server's management API, as typed calls."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

from veilvit_shared.errors import NotFoundError
from veilvit_shared.protocol import messages
from veilvit_shared.protocol.connection import Connection, Request
from veilvit_shared.protocol.messages import CHECKSUM_HEADER, ModelInfo, Split

_CHUNK_BYTES = 2**20


class Remote:
    def __init__(self, connection: Connection) -> None:
        self.connection, self._call, self._send = connection, connection.call, connection.send

    def models(self) -> list[ModelInfo]:
        return self._call(Request("GET", "/v1/models"), messages.ModelList).models

    def describe(self, name: str) -> ModelInfo:
        return self._call(_on("GET", name), ModelInfo)

    def find(self, name: str) -> ModelInfo | None:
        try:
            return self.describe(name)
        except NotFoundError:
            return None

    def create(self, name: str, request: messages.ModelRequest) -> ModelInfo:
        return self._call(_on("PUT", name), ModelInfo, request)

    def shards(self, name: str) -> set[tuple[Split, int]]:
        listed = self._call(_on("GET", name, "/shards"), messages.ShardList).shards
        return {(split, number) for split, numbers in listed.items() for number in numbers}

    def upload(
        self, name: str, place: str, content: bytes, report: Callable[[float], None] | None = None
    ) -> None:
        checksum, chunks = hashlib.sha256(content).hexdigest(), _Chunks(content, report)
        headers = {CHECKSUM_HEADER: checksum, "Content-Length": str(len(content))}
        self._send(_on("PUT", name, f"/{place}")._replace(content=chunks, headers=headers))

    def upload_shard(self, name: str, split: Split, number: int, shard: bytes) -> None:
        self.upload(name, f"shards/{split}/{number}", shard)

    def download_shard(self, name: str, split: Split, number: int) -> bytes:
        return self._send(_on("GET", name, f"/shards/{split}/{number}"))[0]

    def download_weights(self, name: str, version: int | None, sink: IO[bytes], limit: int) -> None:
        place = f"/weights?version={version:d}" if version else "/weights"
        self.connection.stream(_on("GET", name, place), sink, limit)

    def start_job(self, name: str, request: messages.JobRequest) -> ModelInfo:
        return self._call(_on("POST", name, "/jobs"), ModelInfo, request)

    def cancel(self, name: str) -> ModelInfo:
        return self._call(_on("POST", name, "/cancel", repeatable=False), ModelInfo)

    def serve(self, name: str, version: int) -> ModelInfo:
        choice = messages.ServeRequest(version=version)
        return self._call(_on("PUT", name, "/served"), ModelInfo, choice)

    def rotate(self, name: str, successor: str) -> ModelInfo:
        swap = messages.RotationRequest(successor=successor)
        return self._call(_on("POST", name, "/rotation", repeatable=False), ModelInfo, swap)

    def invite(self, name: str, seconds: float | None) -> messages.IssuedToken:
        request = _on("POST", name, "/invitations", repeatable=False)
        return self._call(
            request, messages.IssuedToken, messages.InvitationRequest(seconds=seconds)
        )

    def invitations(self, name: str) -> list[messages.InvitationInfo]:
        return self._call(_on("GET", name, "/invitations"), messages.InvitationList).invitations

    def revoke(self, name: str, invitation: str) -> None:
        self._send(_on("DELETE", name, f"/invitations/{invitation}", repeatable=False))

    def delete(self, name: str) -> None:
        self._send(_on("DELETE", name, repeatable=False))


@dataclass
class _Chunks:
    content: bytes
    report: Callable[[float], None] | None

    def __iter__(self) -> Iterator[bytes]:
        for start in range(0, len(self.content), _CHUNK_BYTES):
            yield self.content[start : start + _CHUNK_BYTES]
            if self.report:
                self.report(min((start + _CHUNK_BYTES) / len(self.content), 1))


def _on(method: str, model: str, place: str = "", *, repeatable: bool = True) -> Request:
    path = f"/v1/models/{messages.checked_name(model)}{place}"
    return Request(method, path, repeatable=repeatable)
