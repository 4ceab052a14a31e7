"""Fingerprints of the photos that were sent, so that new ones can be checked without them."""

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from veilvit_owner.keystore.plan import PlannedPhoto
from veilvit_shared.errors import InputError
from veilvit_shared.photos.scenes import Fingerprint

Fingerprints = dict[str, Fingerprint]  # by the SHA-256 of the photo's file


def only_of(prints: Fingerprints, photos: list[PlannedPhoto]) -> Fingerprints:
    return {photo.sha256: prints[photo.sha256] for photo in photos if photo.sha256 in prints}


def packed(prints: Fingerprints) -> bytes:
    return save(
        {
            "sha256": np.frombuffer(bytes.fromhex("".join(prints)), np.uint8).reshape(-1, 32),
            "colours": np.array([each.colours for each in prints.values()], np.float32),
            "grey": np.array([each.grey for each in prints.values()], np.uint8),
        }
    )


def unpacked(content: bytes, place: object) -> Fingerprints:
    try:
        rows = zip(*map(load(content).__getitem__, ("sha256", "colours", "grey")), strict=True)
        return {
            digest.tobytes().hex(): Fingerprint(colours, grey) for digest, colours, grey in rows
        }
    except (SafetensorError, KeyError, ValueError):
        raise InputError(
            f"The fingerprints in {place} are damaged.",
            "Delete that file: `sync` makes them again from the photos.",
        ) from None
