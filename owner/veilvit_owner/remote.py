"""The server's management API, as typed calls."""

import hashlib
from collections.abc import Iterable
from typing import IO

from veilvit_shared.connection import Connection
from veilvit_shared.errors import NotFoundError
from veilvit_shared.messages import (
    CHECKSUM_HEADER,
    IssuedToken,
    JobRequest,
    ModelInfo,
    ModelList,
    ModelRequest,
    ShardList,
    Split,
    checked_name,
)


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

    def shards(self, name: str) -> dict[Split, list[int]]:
        return self.connection.call("GET", f"{_path(name)}/shards", ShardList).shards

    def upload_weights(self, name: str, chunks: Iterable[bytes], sha256: str) -> None:
        self.connection.send("PUT", f"{_path(name)}/weights", chunks, {CHECKSUM_HEADER: sha256})

    def upload_shard(self, name: str, split: Split, number: int, shard: bytes) -> None:
        checksum = {CHECKSUM_HEADER: hashlib.sha256(shard).hexdigest()}
        self.connection.send("PUT", f"{_path(name)}/shards/{split}/{number}", shard, checksum)

    def start_job(self, name: str, request: JobRequest) -> ModelInfo:
        return self.connection.call("POST", f"{_path(name)}/jobs", ModelInfo, request)

    def cancel(self, name: str) -> ModelInfo:
        return self.connection.call("POST", f"{_path(name)}/cancel", ModelInfo)

    def query_token(self, name: str) -> str:
        return self.connection.call("POST", f"{_path(name)}/tokens", IssuedToken).token

    def download_weights(self, name: str, sink: IO[bytes], limit: int) -> None:
        self.connection.stream("GET", f"{_path(name)}/weights", sink, limit)

    def delete(self, name: str) -> None:
        self.connection.send("DELETE", _path(name))


def _path(name: str) -> str:
    return f"/v1/models/{checked_name(name)}"
