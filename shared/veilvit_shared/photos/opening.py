"""Opening an image within our own limits, and leaving Pillow as the host program set it up."""

import io
import threading
from pathlib import Path

from PIL import Image, ImageFile, UnidentifiedImageError

MAX_PIXELS = 250_000_000
# Pillow's other decoders include one that runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")
_LIMIT_LOCK = threading.Lock()

Source = str | Path | bytes


def open_image(source: Source) -> ImageFile.ImageFile:
    """Pillow has one limit for the whole process, so ours holds only while a header is read."""

    def file() -> str | Path | io.BytesIO:
        return io.BytesIO(source) if isinstance(source, bytes) else source

    with _LIMIT_LOCK:
        hosts_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
        try:
            image = Image.open(file(), formats=_FORMATS)
        except UnidentifiedImageError:
            import pillow_heif  # registering it would open the host's own uploads to libheif

            if not pillow_heif.is_supported(source):
                raise
            image = pillow_heif.HeifImageFile(file())
        finally:
            Image.MAX_IMAGE_PIXELS = hosts_limit
    if image.width * image.height > MAX_PIXELS:  # Pillow only warns, up to twice its limit
        image.close()
        raise Image.DecompressionBombError
    return image
