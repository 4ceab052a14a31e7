"""Finding, reading and drawing photos."""

from veilvit_shared.photos.reading import read_for

__all__ = ["read_for"]
