"""Opening an image within our own limits, and leaving Pillow as the host program set it up."""

import stat
import threading
from pathlib import Path
from typing import IO

from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from veilvit_shared.errors import PhotoError

MAX_PIXELS = 250_000_000
MAX_FILE_BYTES = 2**30
_MAX_PROFILE_BYTES = 2**25  # slide scanners write some of several megabytes
# Pillow's other decoders include one that runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")
_LIMIT_LOCK = threading.Lock()


def open_file(path: Path) -> IO[bytes]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # reading a pipe could wait for ever
        raise PhotoError("It is a folder, a pipe or a device, and not a file.", "Give a file.")
    check_file_size(status.st_size)
    return path.open("rb")


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise PhotoError(f"It is over {MAX_FILE_BYTES // 2**20:,} MiB.", "Save a smaller copy.")


def open_image(file: IO[bytes]) -> ImageFile.ImageFile:
    """Pillow's limits are for the whole process, so ours hold only while a header is read."""
    with _LIMIT_LOCK:
        hosts_limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = MAX_PIXELS, _MAX_PROFILE_BYTES
        try:
            image = Image.open(file, formats=_FORMATS)
        except UnidentifiedImageError:
            import pillow_heif  # registering it would open the host's own uploads to libheif

            file.seek(0)
            if not pillow_heif.is_supported(file):
                raise
            image = pillow_heif.HeifImageFile(file)
        finally:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = hosts_limits
    if image.width * image.height > MAX_PIXELS:  # Pillow only warns, up to twice its limit
        raise Image.DecompressionBombError
    return image
