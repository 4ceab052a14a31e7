"""Telling photos from the other files in a folder."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

NOT_A_PHOTO = "its name is not that of a JPEG, PNG, WebP, HEIC, AVIF, TIFF, BMP or GIF."
_PHOTO_NAME = re.compile(
    r"\.(jpe?g|jpe|jfif|png|hei[cf]|hif|webp|tiff?|bmp|gif|avif)$", re.IGNORECASE
)
_CLUTTER = {
    *("__macosx", "icon\r", "thumbs.db", "desktop.ini", "$recycle.bin", "lost+found", "@eadir"),
    *("system volume information", "@recycle", "#recycle", "#snapshot"),
    *("veilvit-audit", "veilvit-demo", "veilvit-experiments", "veilvit-dry-run.png"),
}


def is_clutter(name: str) -> bool:
    """Whether a file or folder is one that systems, or our own reports, leave beside photos."""
    return name.startswith(".") or name.casefold() in _CLUTTER


def is_photo(name: str) -> bool:
    return not is_clutter(name) and _PHOTO_NAME.search(name) is not None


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
