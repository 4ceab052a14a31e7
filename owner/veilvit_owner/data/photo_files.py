"""Files in folders and in zip archives. A member's path runs through its archive: a.zip/b/c.jpg."""

import functools
import hashlib
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from veilvit_shared.errors import InputError, PhotoError
from veilvit_shared.photos.finding import find_files, is_clutter, is_photo
from veilvit_shared.photos.reading import MAX_FILE_BYTES

_DEEPEST_MEMBER = 64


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
            place = path
            for part in parts:
                self.children[place].add(place / part)
                place /= part
            self.members[place] = member


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def folders(parent: Path) -> list[Path]:
    if archive := _archive_of(parent):
        return sorted(path for path in archive.children[parent] if path not in archive.members)
    return sorted(path for path in parent.iterdir() if path.is_dir() and not is_clutter(path.name))


def files_in(parent: Path) -> list[Path]:
    if archive := _archive_of(parent):
        return sorted(path for path in archive.children[parent] if path in archive.members)
    return sorted(path for path in parent.iterdir() if not (path.is_dir() or is_clutter(path.name)))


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
    try:
        archive = _archive_of(path)
        size = archive.members[path].file_size if archive else path.stat().st_size
        if size > MAX_FILE_BYTES:
            raise PhotoError(f"It is over {MAX_FILE_BYTES // 2**20:,} MiB.", "Save a smaller copy.")
        with archive.zip.open(archive.members[path]) if archive else path.open("rb") as file:
            return file.read(size)
    except KeyError:
        raise PhotoError("It is not in the archive.", "Check the archive.") from None
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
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


def _archive_of(path: Path) -> _Archive | None:
    if ".zip" not in str(path).lower():
        return None
    found = next(filter(is_archive, (path, *path.parents)), None)
    return _opened(found, found.resolve(), found.stat().st_mtime_ns) if found else None


@functools.lru_cache(maxsize=4)
def _opened(path: Path, _real: Path, _changed: int) -> _Archive:
    return _Archive(path)
