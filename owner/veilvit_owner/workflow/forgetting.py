"""Finding the photos that are to be forgotten, and erasing the owner's own records of them."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from veilvit_owner.data.photo_files import file_digest
from veilvit_owner.keystore.plan import Plan, PlannedPhoto, parse_path
from veilvit_owner.keystore.records import Keys
from veilvit_owner.workflow.owned import OwnedModel
from veilvit_shared.cipher.mosaic import Mosaic
from veilvit_shared.errors import InputError
from veilvit_shared.photos.bursts import BurstGuard
from veilvit_shared.photos.finding import find_files

Parts = tuple[str, ...]


def find_photos(plan: Plan, files: Iterable[Path]) -> list[PlannedPhoto]:
    """Those that were sent from these files or folders, or that have the same content."""
    under: dict[Parts, set[str]] = defaultdict(set)
    ending: dict[Parts, dict[str, Path]] = defaultdict(dict)
    for photo in plan.photos:
        for path in map(parse_path, photo.paths):
            for parts in _spellings(path):
                for length in range(1, len(parts) + 1):
                    under[parts[:length]].add(photo.sha256)
                    ending[parts[-length:]].setdefault(photo.sha256, path)
    sent, wanted = {photo.sha256 for photo in plan.photos}, set[str]()
    for file in files:
        found = {digest for parts in _spellings(file) for digest in under.get(parts, ())}
        found |= {*map(file_digest, find_files(file) if file.is_dir() else [file])} & sent
        if not found and not file.exists():  # then the end of its path may do
            alike = ending.get(_parts(file), {})
            if len(alike) > 1:
                first, second, *_ = alike.values()
                raise InputError(
                    f"{file} could be {first} or {second}.",
                    "Give its whole path. Nothing was erased.",
                )
            found = set(alike)
        if not found:
            namesake = next(iter(ending.get(_parts(file)[-1:], {}).values()), None)
            raise InputError(
                f"The model has no record of {file}: it was never sent, or is forgotten already.",
                f"Did you mean {namesake}? " * bool(namesake) + "Nothing was erased.",
            )
        wanted |= found
    return [photo for photo in plan.photos if photo.sha256 in wanted]


def marked(plan: Plan, photos: list[PlannedPhoto]) -> Plan:
    ids, gone = {photo.id for photo in photos}, {"removed": True, "forgotten": True}
    planned = [each.model_copy(update=gone) if each.id in ids else each for each in plan.photos]
    return plan.changed(photos=planned, contents=[])  # their hashes went into those digests


def erase_records(owned: OwnedModel, keys: Keys, plan: Plan) -> Plan:
    """Once the server has erased the photos. The caller saves the plan that is returned."""
    home, kept = owned.home, [photo for photo in plan.photos if not photo.forgotten]
    prints = home.fingerprints(owned.name)
    if isinstance(keys.cipher, Mosaic):  # `evaluate` may have remembered their scenes
        with closing(BurstGuard(keys.cipher, home.root).recent) as recent, recent.locked():
            for digest in {photo.sha256 for photo in plan.photos if photo.forgotten}:
                recent.forget(prints[digest].colours if digest in prints else None)
    home.replace_fingerprints(
        owned.name, {p.sha256: prints[p.sha256] for p in kept if p.sha256 in prints}
    )
    home.clear_retired(owned.name)
    return plan.changed(photos=kept, erased=plan.revision)


def _spellings(path: Path) -> set[Parts]:
    return {_parts(path.absolute()), _parts(path.resolve())}


def _parts(path: Path) -> Parts:
    """Systems differ in how they compose accents."""
    return tuple(unicodedata.normalize("NFC", part) for part in path.parts)
