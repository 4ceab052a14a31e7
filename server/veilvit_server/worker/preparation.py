"""Preparing a version's faster form, while the version already answers."""

import logging
from contextlib import suppress

from safetensors.torch import save_file

from veilvit_server.serving.fast_path import prepare
from veilvit_server.serving.loaded_models import load_familiarity, load_weights
from veilvit_server.store import preparations, shards
from veilvit_server.store.files import Files
from veilvit_shared.errors import NotFoundError, RevisionError
from veilvit_shared.nn.hardware import Hardware
from veilvit_shared.protocol.messages import Serving

_log = logging.getLogger("veilvit.trainer")


def prepare_next(files: Files, hardware: Hardware) -> bool:
    """Whether a version was waiting. After a failure it goes on in fp32, and is tried again."""
    if (claimed := preparations.claim(files)) is None:
        return False
    try:
        with suppress(NotFoundError, RevisionError, FileNotFoundError):  # its model has changed
            _prepare(files, claimed, hardware)
    except Exception:
        _log.exception("Can't prepare a version's faster form")
    return True


def _prepare(files: Files, claimed: preparations.Preparation, hardware: Hardware) -> None:
    version, spec, shard_files = claimed
    serving, storage = Serving(**version.serving), files.storage
    if not all(shard_files.values()):
        return preparations.finish(files, version, serving)
    weights = load_weights(storage, version.file)
    familiarity = load_familiarity(storage, version.familiarity_file)
    with shards.joined(storage, shard_files, spec) as (train, validation):
        serving, int8 = prepare(
            spec, weights, serving.set_size, train, validation, hardware, familiarity
        )
    with storage.scratch_file() as path:
        save_file(int8, path)
        preparations.finish(files, version, serving, *[path] * bool(int8))
    _log.info("A version is prepared, in %s", serving)
