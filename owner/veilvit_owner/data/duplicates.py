"""Reading every photo once before anything is sent, to find those that repeat others."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from veilvit_owner.data.datasets import readable
from veilvit_owner.data.listing import Labelled
from veilvit_owner.data.near_duplicates import find_near_duplicates
from veilvit_owner.data.photo_files import digest, photo_bytes
from veilvit_owner.reporter import Reporter
from veilvit_shared.cipher.tiling import Tiling
from veilvit_shared.errors import InputError
from veilvit_shared.photos.reading import read_each, read_photo
from veilvit_shared.photos.scenes import THUMBNAIL, Fingerprint, fingerprint

_FEWEST_SCENES = 3


@dataclass(frozen=True, eq=False)
class Surveyed:
    path: Path
    label: str
    sha256: str
    fingerprint: Fingerprint


Repeats = dict[Surveyed, Surveyed]  # for each photo that repeats earlier ones, the first of them


def survey(
    photos: Sequence[Labelled], reporter: Reporter, tiling: Tiling | None = None
) -> list[Surveyed]:
    """The photos that can be read, under the window of any `tiling`. The others are reported."""

    def read(photo: Labelled) -> Surveyed:
        content = photo_bytes(photo.path)
        thumbnail = read_photo(content, THUMBNAIL, tiling)
        return Surveyed(photo.path, photo.label, digest(content), fingerprint(thumbnail))

    results = readable(photos, read_each(read, photos), "Reading photos", reporter)
    return [surveyed for _, surveyed in results]


def find_repeats(photos: list[Surveyed], reporter: Reporter, *, only_copies: bool) -> Repeats:
    repeats = find_near_duplicates(
        [photo.fingerprint for photo in photos],
        lambda fraction: reporter.progress("Looking for duplicates", fraction),
        only_copies=only_copies,
    )
    return {photos[repeat]: photos[first] for repeat, first in sorted(repeats.items())}


def distinct(photos: Sequence[Labelled], reporter: Reporter) -> list[Labelled]:
    """One photo of each scene, for the work that is done locally."""
    found = survey(photos, reporter)
    repeats = find_repeats(found, reporter, only_copies=False)
    return [Labelled(photo.path, photo.label) for photo in found if photo not in repeats]


def without_near_duplicates(
    photos: list[Surveyed], earlier: list[Surveyed], reporter: Reporter
) -> list[Surveyed]:
    """Those that repeat neither each other nor a photo that was sent `earlier`."""
    found = find_repeats(earlier + photos, reporter, only_copies=False)
    repeats = {photo: found[photo] for photo in photos if photo in found}
    kept = [photo for photo in photos if photo not in repeats]
    left = Counter(photo.label for photo in earlier + kept)
    for label, count in Counter(photo.label for photo in repeats).items():
        if left[label] < min(count, _FEWEST_SCENES):
            raise InputError(
                f"Class {label!r} is nearly all near-duplicates ({count} of {count + left[label]} "
                "photos), which in mosaic would fill in each other's gaps.",
                "Add other scenes, or pass --keep-near-duplicates if the server may see these.",
            )
    reporter.warn_of_each(
        f"Left out {repeat.path}: a near-duplicate of {first.path}"
        for repeat, first in repeats.items()
    )
    if repeats:
        reporter.warn(
            f"Near-duplicates left out: {len(repeats)} of {len(photos)} photos. "
            "In mosaic they would fill in each other's gaps."
        )
    return kept
