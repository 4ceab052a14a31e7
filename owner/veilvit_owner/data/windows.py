"""Choosing one intensity window for a model, from its training photos."""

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
_OTHER_SCALE = 10
_LEAST_OF_A_SCALE = 0.6


class _Measured(NamedTuple):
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
    stated = {scan.stated for scan in scans}
    # MRI has no units, so a scanner states a window for each image.
    if not scans or (not asked and len(stated) > 1 and None not in stated):
        return None
    lows, highs = np.array([scan.range for scan in scans]).T
    (least, _), (_, most), (narrowest, widest) = (
        np.quantile(each, (_UNUSUAL, 1 - _UNUSUAL), method="nearest").tolist()
        for each in (lows, highs, highs - lows)
    )
    window = asked or (stated.pop() if len(stated) == 1 else None)
    if window is None:
        if widest > _OTHER_SCALE * narrowest:
            raise InputError(
                f"The photos' values are on different scales: some span {narrowest:g} levels and "
                f"others {widest:g}. One intensity window would leave the former black.",
                "Pass --window each to scale each by itself, or choose with --window LOW:HIGH.",
            )
        window = full_scale((least, most), BIT_DEPTHS, all(scan.floats for scan in scans))
        if window is None or most - least < _LEAST_OF_A_SCALE * window[1]:
            window = (least, most)
    usual = (min(least, window[0]), max(most, window[1]))
    return Window(low=window[0], high=window[1], usual=usual, narrowest=narrowest)


def _measure(photo: Labelled) -> _Measured | None:
    with opened(photo_bytes(photo.path)) as image:
        if not isinstance(image, Scan) or image.values.dtype == np.uint8:
            return None
        return _Measured(image.range, image.window, image.values.dtype.kind == "f")
