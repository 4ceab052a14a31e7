"""Finding the photos that are to be forgotten, and erasing the owner's own records of them."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np

from veilvit_owner.data.photo_files import file_digest
from veilvit_owner.keystore.fingerprints import only_of
from veilvit_owner.keystore.home import Home
from veilvit_owner.keystore.plan import Plan, PlannedPhoto, parse_path
from veilvit_shared.cipher.mosaic import Mosaic
from veilvit_shared.errors import InputError
from veilvit_shared.photos.bursts import BurstGuard
from veilvit_shared.photos.finding import find_files

Parts = tuple[str, ...]


def find_photos(plan: Plan, files: Iterable[Path]) -> list[PlannedPhoto]:
    """Those that were sent from these files or folders, or that have the same content."""
    places = _Places(plan)
    wanted = {digest for file in files for digest in places.find(file)}
    return [photo for photo in plan.photos if photo.sha256 in wanted]


class _Places:
    """The hashes of a plan's photos, by where they lie and where they lay."""

    def __init__(self, plan: Plan) -> None:
        self._sent = {photo.sha256 for photo in plan.photos}
        self._now: dict[Parts, set[str]] = defaultdict(set)
        self._earlier: dict[Parts, set[str]] = defaultdict(set)
        self._ending: dict[Parts, dict[str, Path]] = defaultdict(dict)
        self._folders: set[Parts] = set()
        for photo in plan.photos:
            for number, path in enumerate(map(parse_path, photo.paths)):
                for parts in _spellings(path):
                    self._folders.add(parts[:-1])
                    for length in range(1, len(parts) + 1):
                        (self._earlier if number else self._now)[parts[:length]].add(photo.sha256)
                        self._ending[parts[-length:]].setdefault(photo.sha256, path)

    def find(self, file: Path) -> set[str]:
        if not file.parts:
            raise InputError(f"{str(file)!r} names no file.", "Name one. Nothing was erased.")
        now, earlier = (
            {digest for parts in _spellings(file) for digest in under.get(parts, ())}
            for under in (self._now, self._earlier)
        )
        alike = {*map(file_digest, find_files(file) if file.is_dir() else [file])} & self._sent
        if found := now | alike or earlier or self._by_its_end(file):
            return found
        namesake = next(iter(self._ending.get(_parts(file)[-1:], {}).values()), None)
        raise InputError(
            f"The model has no record of {file}: it was never sent, or is forgotten already.",
            f"Did you mean {namesake}? " * bool(namesake) + "Nothing was erased.",
        )

    def _by_its_end(self, file: Path) -> set[str]:
        """Not if it names a real place, or a repeated command would erase a namesake elsewhere."""
        in_a_folder = len(file.parts) > 1 and file.parent.is_dir()
        if file.exists() or in_a_folder or _spellings(file.parent) & self._folders:
            return set()
        if len(alike := self._ending.get(_parts(file), {})) > 1:
            first, second, *_ = alike.values()
            raise InputError(
                f"{file} could be {first} or {second}.", "Give its whole path. Nothing was erased."
            )
        return set(alike)


def marked(plan: Plan, photos: list[PlannedPhoto]) -> Plan:
    ids, gone = {photo.id for photo in photos}, {"removed": True, "forgotten": True}
    planned = [each.model_copy(update=gone) if each.id in ids else each for each in plan.photos]
    return plan.changed(photos=planned, contents=[])  # their hashes went into those digests


def erase_records(home: Home, name: str, plan: Plan) -> Plan:
    """Once the server has erased the photos. The caller saves the plan that is returned."""
    kept, gone = ([p for p in plan.photos if p.forgotten == side] for side in (False, True))
    forget_scenes(home, name, gone)
    home.replace_fingerprints(name, only_of(home.fingerprints(name), kept))
    home.clear_retired(name)
    ids = plan.erased_ids + [photo.id for photo in gone]
    return plan.changed(photos=kept, erased=plan.revision, erased_ids=ids)


def forget_scenes(home: Home, name: str, photos: list[PlannedPhoto]) -> None:
    """`evaluate` and `report` may have remembered them, as any client does."""
    if not isinstance(cipher := home.keys(name).cipher, Mosaic):
        return
    prints = home.fingerprints(name)
    colours = [prints[photo.sha256].colours for photo in photos if photo.sha256 in prints]
    with closing(BurstGuard(cipher, home.root).recent) as recent, recent.locked():
        recent.forget(np.array(colours) if photos and len(colours) == len(photos) else None)


def _spellings(path: Path) -> set[Parts]:
    return {_parts(path.absolute()), _parts(path.resolve())}


def _parts(path: Path) -> Parts:
    """Systems differ in how they compose accents."""
    return tuple(unicodedata.normalize("NFC", part) for part in path.parts)
