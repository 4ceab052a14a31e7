"""What a server really holds of a model, read back from its files."""

from collections import Counter

from safetensors.numpy import load

from parties import TINY
from veilvit_owner import Options
from veilvit_shared.photos.reading import encrypt_photo

# The quickest to upload and to train: few tiles, and nothing to estimate first.
QUICK = Options(backbone=TINY, scheme="paper", patch_size=32)


def held(server, owner, name):
    """Each image's encrypted bytes, class and split."""
    owner.invite(name)  # which finishes any rotation that the home has missed
    classes = owner.home.keys(name).classes
    with server.http() as http:
        for split, checksums in http.get(f"/v1/models/{name}/contents").json()["shards"].items():
            for checksum in checksums:
                shard = load(http.get(f"/v1/models/{name}/shards/{checksum}").content)
                for tiles, label in zip(shard["tiles"], shard["labels"], strict=True):
                    yield tiles.tobytes(), classes[label], split


def encrypted(owner, name, path):
    return encrypt_photo(owner.home.keys(name).cipher, path).tobytes()


def assert_holds(server, owner, name, *folders):
    """Just the photos in these folders, under the current key. Returns their splits by name."""
    images = list(held(server, owner, name))
    files = {encrypted(owner, name, p): p for folder in folders for p in folder.glob("*/*")}
    found = Counter((getattr(files.get(tiles), "name", "?"), label) for tiles, label, _ in images)
    assert found == Counter((path.name, path.parent.name) for path in files.values())
    return {files[tiles].name: split for tiles, _, split in images}


def found_in(folder, needle):
    return [p for p in folder.rglob("*") if p.is_file() and needle in p.read_bytes()]
