"""The server's management API, as typed calls."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

from veilvit_shared.errors import NotFoundError
from veilvit_shared.protocol.connection import Connection
from veilvit_shared.protocol.messages import (
    CHECKSUM_HEADER,
    InvitationInfo,
    InvitationList,
    InvitationRequest,
    IssuedToken,
    JobRequest,
    ModelInfo,
    ModelList,
    ModelRequest,
    RotationRequest,
    ServeRequest,
    ShardList,
    Split,
    checked_name,
)

_CHUNK_BYTES = 2**20


class Remote:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def models(self) -> list[ModelInfo]:
        return self.connection.call("GET", "/v1/models", ModelList).models

    def describe(self, name: str) -> ModelInfo:
        return self.connection.call("GET", _path(name), ModelInfo)

    def find(self, name: str) -> ModelInfo | None:
        try:
            return self.describe(name)
        except NotFoundError:
            return None

    def create(self, name: str, request: ModelRequest) -> ModelInfo:
        return self.connection.call("PUT", _path(name), ModelInfo, request)

    def shards(self, name: str) -> set[tuple[Split, int]]:
        listed = self.connection.call("GET", f"{_path(name)}/shards", ShardList).shards
        return {(split, number) for split, numbers in listed.items() for number in numbers}

    def upload(
        self, name: str, place: str, content: bytes, report: Callable[[float], None] | None = None
    ) -> None:
        headers = {
            CHECKSUM_HEADER: hashlib.sha256(content).hexdigest(),
            "Content-Length": str(len(content)),
        }
        self.connection.send("PUT", f"{_path(name)}/{place}", _Chunks(content, report), headers)

    def upload_shard(self, name: str, split: Split, number: int, shard: bytes) -> None:
        self.upload(name, f"shards/{split}/{number}", shard)

    def download_shard(self, name: str, split: Split, number: int) -> bytes:
        return self.connection.send("GET", f"{_path(name)}/shards/{split}/{number}")[0]

    def download_weights(self, name: str, version: int | None, sink: IO[bytes], limit: int) -> None:
        path = f"{_path(name)}/weights" + (f"?version={version:d}" if version else "")
        self.connection.stream("GET", path, sink, limit)

    def start_job(self, name: str, request: JobRequest) -> ModelInfo:
        return self.connection.call("POST", f"{_path(name)}/jobs", ModelInfo, request)

    def cancel(self, name: str) -> ModelInfo:
        return self.connection.call("POST", f"{_path(name)}/cancel", ModelInfo, repeatable=False)

    def serve(self, name: str, version: int) -> ModelInfo:
        request = ServeRequest(version=version)
        return self.connection.call("PUT", f"{_path(name)}/served", ModelInfo, request)

    def rotate(self, name: str, successor: str) -> None:
        path, request = f"{_path(name)}/rotation", RotationRequest(successor=successor)
        self.connection.call("POST", path, ModelInfo, request, repeatable=False)

    def invite(self, name: str, seconds: float | None) -> IssuedToken:
        path, request = f"{_path(name)}/invitations", InvitationRequest(seconds=seconds)
        return self.connection.call("POST", path, IssuedToken, request, repeatable=False)

    def invitations(self, name: str) -> list[InvitationInfo]:
        return self.connection.call("GET", f"{_path(name)}/invitations", InvitationList).invitations

    def revoke(self, name: str, invitation: str) -> None:
        self.connection.send("DELETE", f"{_path(name)}/invitations/{invitation}", repeatable=False)

    def delete(self, name: str) -> None:
        self.connection.send("DELETE", _path(name), repeatable=False)


@dataclass
class _Chunks:
    content: bytes
    report: Callable[[float], None] | None

    def __iter__(self) -> Iterator[bytes]:
        for start in range(0, len(self.content), _CHUNK_BYTES):
            yield self.content[start : start + _CHUNK_BYTES]
            if self.report:
                self.report(min((start + _CHUNK_BYTES) / len(self.content), 1))


def _path(name: str) -> str:
    return f"/v1/models/{checked_name(name)}"
