"""Choosing one intensity window for a model, from its training photos."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from veilvit_owner.data.listing import Labelled
from veilvit_owner.data.photo_files import photo_bytes
from veilvit_owner.data.sampling import in_turns
from veilvit_shared.cipher.tiling import BIT_DEPTHS, Window
from veilvit_shared.errors import InputError
from veilvit_shared.photos.reading import opened, read_each
from veilvit_shared.photos.scans import Range, Scan, full_scale

AskedWindow = Range | Literal["each"] | None

_PHOTOS_MEASURED = 200
_UNUSUAL = 0.05  # the share of photos at each end that has no say
_MOST = 0.9
_OTHER_SCALE = 10
_LEAST_OF_A_SCALE = 0.6


class _Measured(NamedTuple):
    label: str
    range: Range
    stated: Range | None
    floats: bool


def choose_window(photos: Sequence[Labelled], asked: AskedWindow) -> Window | None:
    """None if the photos have 8 bits, or if each is to have its own."""
    if asked == "each":
        return None
    results = read_each(_measure, in_turns(photos, _PHOTOS_MEASURED))
    scans = [result for result in results if isinstance(result, _Measured)]
    if asked and not scans:
        raise InputError("These photos have 8 bits, so they take no window.", "Leave --window out.")
    stated = Counter(scan.stated for scan in scans if scan.stated)
    window = asked or next((each for each in stated if stated[each] > _MOST * len(scans)), None)
    # MRI has no units, so a scanner states a window for each image.
    if not scans or (not window and stated.total() > _MOST * len(scans)):
        return None
    ranges = np.array([(*scan.range, scan.range[1] - scan.range[0]) for scan in scans])
    usual = np.quantile(ranges, (_UNUSUAL, 1 - _UNUSUAL), axis=0, method="nearest")
    narrowest, widest = usual[:, 2].tolist()
    # A rare class, such as empty or overheated frames, is not unusual.
    labels = np.array([scan.label for scan in scans])
    usual = np.vstack([usual, *(np.median(ranges[labels == c], axis=0) for c in set(labels))])
    least, most = float(usual[:, 0].min()), float(usual[:, 1].max())
    if window is None:
        if widest > _OTHER_SCALE * narrowest:
            raise InputError(
                f"The photos' values are on different scales: some span {narrowest:g} levels and "
                f"others {widest:g}. One intensity window would leave the former black.",
                "If they share their units, pass --window LOW:HIGH. If not, --window each.",
            )
        window = full_scale((least, most), BIT_DEPTHS, all(scan.floats for scan in scans))
        if window is None or most - least < _LEAST_OF_A_SCALE * window[1]:
            window = (least, most)
    return Window(
        low=window[0],
        high=window[1],
        usual=(min(least, window[0]), max(most, window[1])),
        narrowest=(ranges if asked else usual)[:, 2].min(),
    )


def _measure(photo: Labelled) -> _Measured | None:
    with opened(photo_bytes(photo.path)) as image:
        if not isinstance(image, Scan) or image.values.dtype == np.uint8:
            return None
        return _Measured(photo.label, image.range, image.window, image.values.dtype.kind == "f")
