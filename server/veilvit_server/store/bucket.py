"""Files in an S3 bucket."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import obstore
from obstore.store import S3Store

from veilvit_server.store.storage import CHUNK_BYTES, BucketError, Storage, file_name
from veilvit_shared.errors import InputError
from veilvit_shared.protocol.messages import MAX_SHARD_BYTES

_SILENCE, _SILENCE_IN_A_WRITE = timedelta(seconds=20), timedelta(minutes=10)
_RETRIES: Any = {"max_retries": 5, "retry_timeout": timedelta(seconds=15)}


class Bucket(Storage):
    def __init__(self, data: Path, url: str) -> None:
        super().__init__(data)
        # Once it is given any client option, obstore reads none from the environment.
        plain = os.environ.get("AWS_ALLOW_HTTP", "").lower() in ("1", "true")
        client: Any = {"timeout": "1h", "allow_http": plain}
        if authority := os.environ.get("AWS_CA_BUNDLE"):
            client["root_certificate"] = Path(authority).read_bytes()
        settings = {"retry_config": _RETRIES, **_profile()}
        # The wait for a reply includes the time that a write's body takes.
        self._store, self._writer = (
            S3Store.from_url(url, client_options=client | {"read_timeout": silence}, **settings)
            for silence in (_SILENCE, _SILENCE_IN_A_WRITE)
        )

    def check(self) -> None:
        with _explained():
            obstore.list_with_delimiter(self._store, "none")

    def put(self, file: str, source: Path) -> None:
        # Photos go in one piece, since the parts of an interrupted upload outlive `delete`.
        parts = source.stat().st_size > MAX_SHARD_BYTES
        with _explained():
            obstore.put(
                self._writer, file_name(file), source, use_multipart=parts, max_concurrency=4
            )

    def read(self, file: str) -> Iterator[bytes]:
        with _explained():
            reply = obstore.get(self._store, file_name(file))
            yield from map(bytes, reply.stream(min_chunk_size=CHUNK_BYTES))

    def names(self) -> set[str]:
        with _explained():
            pages = obstore.list(self._store, chunk_size=1000)
            paths = [each["path"] for page in pages for each in page]
        # A bucket may hold other things too, so only names of our own making count.
        return {path[:32] for path in paths if re.fullmatch(file_name("[0-9a-f]{32}"), path)}

    @contextmanager
    def local(self, file: str) -> Iterator[Path]:
        with self.scratch_file() as path:
            with path.open("wb") as copy:
                copy.writelines(self.read(file))
            yield path

    def remove(self, *files: str) -> None:
        with suppress(FileNotFoundError), _explained():
            obstore.delete(self._store, [file_name(file) for file in files])


@contextmanager
def _explained() -> Iterator[None]:
    """obstore reports a missing bucket as it does a missing file."""
    try:
        yield
    except (obstore.exceptions.BaseError, FileNotFoundError) as error:
        if "NoSuchBucket" in str(error):
            raise BucketError(
                "The bucket does not exist.", "Make it, or correct VEILVIT_FILES_URL."
            ) from None
        if isinstance(error, FileNotFoundError):
            raise
        cause = str(error).partition("\n")[0]
        hint = "Check VEILVIT_FILES_URL and the AWS_ variables."
        raise BucketError(f"Can't use the bucket: {cause}.", hint) from None


def _profile() -> dict[str, Any]:
    """obstore itself reads none of AWS's files."""
    if not (name := os.environ.get("AWS_PROFILE")):
        return {}
    import boto3
    from botocore.exceptions import BotoCoreError
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:  # boto3 renews credentials ten minutes before they end
        return {
            "credential_provider": Boto3CredentialProvider(
                boto3.Session(), ttl=timedelta(minutes=9)
            )
        }
    except (BotoCoreError, ValueError) as error:
        raise InputError(
            f"Can't use the AWS profile {name!r}: {error}.", "Check AWS_PROFILE."
        ) from None
