"""Files in folders, zip archives and memory. A member has a path such as a.zip/b/c.jpg."""

import functools
import hashlib
import os
import secrets
import weakref
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from veilvit_shared.errors import InputError, PhotoError
from veilvit_shared.photos.finding import find_files, is_clutter, is_photo
from veilvit_shared.photos.opening import check_file_size, open_file

_DEEPEST_MEMBER = 64
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)


class HeldPhotos:
    """Files that exist only in this process, and only as long as this object does."""

    def __init__(self) -> None:
        self.root = Path(f"/in-memory-{secrets.token_hex(4)}")
        self.files: dict[str, Callable[[], bytes]] = {}
        _HELD[self.root.name] = self

    def add(self, name: str, fetch: Callable[[], bytes]) -> Path:
        self.files[name] = fetch
        return self.root / name


_HELD = weakref.WeakValueDictionary[str, HeldPhotos]()


class _Archive:
    def __init__(self, path: Path) -> None:
        try:
            self.zip = zipfile.ZipFile(path, metadata_encoding="utf-8")
        except (zipfile.BadZipFile, NotImplementedError):
            raise InputError(f"{path} is not a whole zip archive.", "Pack it again.") from None
        except UnicodeDecodeError:
            raise InputError(
                f"{path} has names in a local code page, and does not say which.",
                "Unpack it, and give the folder.",
            ) from None
        self.members: dict[Path, zipfile.ZipInfo] = {}
        self.children: dict[Path, set[Path]] = defaultdict(set)
        for member in self.zip.infolist():
            parts = [p for p in member.filename.replace("\\", "/").split("/") if p not in ("", ".")]
            if len(parts) > _DEEPEST_MEMBER:
                raise InputError(f"{path} nests over {_DEEPEST_MEMBER} deep.", "Flatten it.")
            if member.filename.endswith(("/", "\\")) or any(map(is_clutter, parts)):
                continue
            if member.flag_bits & 1:
                raise InputError(f"{path} needs a password.", "Unpack it, and give the folder.")
            if member.compress_type not in _METHODS:
                raise InputError(
                    f"{path} is compressed by a method that Python lacks, such as Deflate64.",
                    "Unpack it, and give the folder.",
                )
            place = path
            for part in parts:
                self.children[place].add(place / part)
                place /= part
            self.members[place] = member


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def folders(parent: Path) -> list[Path]:
    return _children(parent, are_folders=True)


def files_in(parent: Path) -> list[Path]:
    return _children(parent, are_folders=False)


def _children(parent: Path, are_folders: bool) -> list[Path]:
    if archive := _archive_of(parent):
        inside = archive.children.get(parent, ())
        names = [path.name for path in inside if (path not in archive.members) == are_folders]
    else:
        with os.scandir(parent) as found:
            names = [entry.name for entry in found if entry.is_dir() == are_folders]
    return [parent / name for name in sorted(names) if not is_clutter(name)]


def is_file(path: Path) -> bool:
    archive = _archive_of(path)
    return path in archive.members if archive else bool(_held(path)) or os.path.isfile(path)  # noqa: PTH113 - never raises


def size_of(path: Path) -> int:
    archive = _archive_of(path)
    return archive.members[path].file_size if archive else path.stat().st_size


def files_under(parent: Path) -> Iterator[Path]:
    if _archive_of(parent):
        yield from files_in(parent)
        for folder in folders(parent):
            yield from files_under(folder)
    else:
        yield from find_files(parent)


def photos_in(parent: Path) -> list[Path]:
    return [path for path in files_in(parent) if is_photo(path.name)]


def photos_under(parent: Path) -> Iterator[Path]:
    return (path for path in files_under(parent) if is_photo(path.name))


def photo_bytes(path: Path) -> bytes:
    if fetch := _held(path):
        return fetch()
    try:
        check_file_size(size := size_of(path))
        archive = _archive_of(path)
        with archive.zip.open(archive.members[path]) if archive else open_file(path) as file:
            return file.read(size)
    except KeyError:
        raise PhotoError("It is not in the archive.", "Check the archive.") from None
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise PhotoError(f"It can't be read: {cause}.", "Check the file.") from None


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def file_digest(path: Path) -> str:
    """Empty for a file that can't be read."""
    try:
        return digest(photo_bytes(path))
    except PhotoError:
        return ""


def _held(path: Path) -> Callable[[], bytes] | None:
    held = _HELD.get(path.parent.name) if _HELD else None
    return held.files.get(path.name) if held else None


def _archive_of(path: Path) -> _Archive | None:
    if ".zip" not in str(path).lower():
        return None
    found = next(filter(is_archive, (path, *path.parents)), None)
    return _opened(found, found.resolve(), found.stat().st_mtime_ns) if found else None


@functools.lru_cache(maxsize=4)
def _opened(path: Path, _real: Path, _changed: int) -> _Archive:
    return _Archive(path)
