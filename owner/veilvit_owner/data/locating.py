"""Finding the files that a table names, as the system or the tool that wrote it would have."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from veilvit_owner.data import photo_files
from veilvit_owner.data.conventions import MASKS
from veilvit_shared.photos.finding import has_photo_suffix

_DEEPEST_FOLDER = 2  # below the table's, in which its paths may start
_MOST_PARTS_CUT = 16
_URL = re.compile(r"/data/local-files/\?d=([^&]*).*|\w{2,}://([^?]*).*")
_UPLOAD_PREFIX = re.compile("^[0-9a-f]{8}-")  # Label Studio's

Names = dict[str, list[Path]]


class Locator:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[Path, Names] = {}
        self._merged: dict[tuple[str, ...], Names] = {}
        self._cut: int | None = None

    def learn(self, names: list[str]) -> int:
        """Work out where a sample of a column's paths start. Returns how many files it names.

        One way must hold for most of them, or a missing file could be taken for its namesake.
        """
        self._cut = None
        lost = [name for name in names if not self.find(name)]
        if len(lost) < len(names):
            lost = [name for name in lost if _written(name).anchor]
        for cut in range(_MOST_PARTS_CUT if lost else 0):
            self._cut = cut
            if 2 * sum(bool(self.find(name)) for name in lost) >= len(lost):
                break
            self._cut = None
        return len({path for name in names for path in self.find(name)[:1]})

    def find(self, name: str) -> list[Path]:
        """Every file that it could mean."""
        written = _written(name)
        found = self._follow([self._start(written)], written.parts[bool(written.anchor) :])
        if not found and self._cut is not None and (parts := written.parts[self._cut :]):
            found = list(filter(photo_files.is_file, _alike(self._within(parts[:-1]), parts[-1])))
        return found

    def as_written(self, name: str) -> Path:
        """For a file that is not there, though a model may have it."""
        written = _written(name)
        return self._start(written).joinpath(*written.parts[bool(written.anchor) :])

    def _start(self, written: PureWindowsPath) -> Path:
        return Path(written.anchor.replace("\\", "/")) if written.anchor else self.root

    def _follow(self, paths: list[Path], parts: tuple[str, ...]) -> list[Path]:
        for part in parts:
            paths = [new for p in paths for new in _alike(self._listing(p), part) or [p / part]]
        return [path for path in paths if photo_files.is_file(path)]

    def _listing(self, folder: Path) -> Names:
        if folder not in self._listings:
            names: Names = {}
            with suppress(OSError, ValueError):
                names = _by_name(photo_files.folders(folder) + photo_files.files_in(folder))
            if not names:  # a table may name any number of folders that are not there
                return names
            self._listings[folder] = names
        return self._listings[folder]

    def _within(self, folders: tuple[str, ...]) -> Names:
        """What lies in any nearby folder whose path ends in `folders`."""
        if not folders:
            return self._nearby
        if folders not in self._merged:
            parents = _alike(self._within(folders[:-1]), folders[-1])
            inside = (each for parent in parents for each in self._listing(parent).values())
            self._merged[folders] = _by_name({path for paths in inside for path in paths})
        return self._merged[folders]

    @functools.cached_property
    def _nearby(self) -> Names:
        entries, folders = list[Path](), [self.root]
        for _ in range(_DEEPEST_FOLDER + 1):
            deeper: list[Path] = []
            for folder in folders:
                with suppress(OSError):
                    inner = photo_files.folders(folder)
                    entries += inner + photo_files.files_in(folder)
                    deeper += (each for each in inner if not MASKS.match(each.name))
            folders = deeper
        return _by_name(entries)


@functools.lru_cache(maxsize=1)
def _written(name: str) -> PureWindowsPath:
    """It takes either kind of slash."""
    url = _URL.fullmatch(name)
    return PureWindowsPath(unquote(url[1] or url[2] or "") if url else name)


def _by_name(paths: Iterable[Path]) -> Names:
    names = defaultdict(list)
    for path in paths:
        for name in {path.name, path.stem if has_photo_suffix(path.name) else path.name}:
            names[_folded(name)].append(path)
    return names


def _alike(names: Names, name: str) -> list[Path]:
    found = names.get(_folded(name)) or names.get(_folded(_UPLOAD_PREFIX.sub("", name)), [])
    return [path for path in found if path.name == name and has_photo_suffix(name)] or found


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
