"""Searching what the server could see for what it must not."""

import json
from urllib.parse import quote

import numpy as np

from parties import EXIF_TEXT
from veilvit_shared.photos.reading import read_for


def spellings(text):
    escaped = json.dumps(text)[1:-1]
    return {text.encode(), text.encode("utf-16-le"), escaped.encode(), quote(text).encode()}


def secrets_of(keys, photo_paths):
    """Each kind of secret, with the byte strings that would give it away."""
    cipher = keys.cipher
    key_needles = spellings(cipher.key.secret) | {bytes.fromhex(cipher.key.secret)}
    orders = (cipher.key.blocks, cipher.key.values, keys.model_key.blocks, keys.model_key.values)
    for order in filter(None, orders):
        for start in (np.array(order[:12]), np.argsort(order)[:12]):
            key_needles |= {gap.join(map(str, start)).encode() for gap in (",", ", ")}
            key_needles |= {start.astype(kind).tobytes() for kind in ("<i2", "<i4", "<i8")}
    images = np.stack([read_for(cipher.tiling, path) for path in photo_paths])
    tiles = [*cipher.tiling.cut(images)[:, 7], *cipher.unkeyed_tiles(images)[0][:, 7]]
    rows = {tile.ravel()[:32].tobytes() for tile in tiles}
    rows |= {tile[:, 0].T.tobytes() for tile in tiles}  # channels last, as in a decoded photo
    return {
        "keys": key_needles,
        "plain tiles": rows,
        "photo files": {path.read_bytes()[2000:2032] for path in photo_paths[:6]},
        "file names": {b"patient-"},
        "class names": set().union(*map(spellings, keys.classes)),
        "EXIF text": spellings(EXIF_TEXT),
    }


def files_under(folder):
    return [path.read_bytes() + bytes(path) for path in folder.rglob("*") if path.is_file()]


def find_leaks(secrets, haystacks):
    return {
        kind
        for kind, needles in secrets.items()
        if any(needle in haystack for haystack in haystacks for needle in needles)
    }
