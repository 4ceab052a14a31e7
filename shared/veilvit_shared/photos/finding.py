"""Telling photos from the other files in a folder."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

FORMATS = "JPEG, PNG, WebP, HEIC, AVIF, TIFF, BMP, GIF, PGM, PPM or DICOM"
NOT_A_PHOTO = f"its name is not that of a {FORMATS} file."
_PHOTO_SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|png|hei[cf]|hif|webp|tiff?|bmp|gif|avif|p[gpn]m|dcm|dicom|ima)$",
    re.IGNORECASE,
)
# Scanners write names such as IM0001 and 1.2.840.113619.
_NUMBERED = re.compile(r"[^.]*\d(\.\d+)*")
_CLUTTER = {
    *("__macosx", "icon\r", "thumbs.db", "desktop.ini", "$recycle.bin", "lost+found", "@eadir"),
    *("system volume information", "@recycle", "#recycle", "#snapshot"),
    *("veilvit-audit", "veilvit-demo", "veilvit-experiments", "veilvit-dry-run.png"),
}


def is_clutter(name: str) -> bool:
    """Whether a file or folder is one that systems, or our own reports, leave beside photos."""
    return name.startswith(".") or name.casefold() in _CLUTTER


def has_photo_suffix(name: str) -> bool:
    return _PHOTO_SUFFIX.search(name) is not None


def is_photo(name: str) -> bool:
    return not is_clutter(name) and bool(has_photo_suffix(name) or _NUMBERED.fullmatch(name))


def find_files(folder: Path) -> Iterator[Path]:
    """Every file under a folder but the clutter, in a fixed order."""
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True, onerror=_raise):
        real = Path(parent).resolve()
        if real in visited:  # a link can lead back to its own parent
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        for name in sorted(files):
            if not is_clutter(name):
                yield Path(parent, name)


def _raise(error: OSError) -> None:
    raise error
