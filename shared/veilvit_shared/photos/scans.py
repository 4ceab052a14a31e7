"""Images of more than 8 bits a channel, and the intensity window that brings them to 8."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from veilvit_shared.cipher.tiling import Window
from veilvit_shared.errors import PhotoError

Range = tuple[float, float]

_VALUES_MEASURED = 2**18
_OUTLIERS = 0.001  # the share of values at each end that may be hot or dead pixels
_OVERSHOOT = 0.05  # resampling leaves values a little beyond black and white
_GAP = 3  # times the others' range, beyond which the highest value is no measurement
_MOST_OUTSIDE, _LEAST_SPREAD = 1 / 3, 1 / 4


@dataclass(frozen=True)
class Scan:
    values: NDArray[Any]  # (rows, columns, 1 or 3)
    window: Range | None = None  # if the file states one
    inverted: bool = False  # its lowest value is white
    opacity: NDArray[Any] | None = None  # (rows, columns, 1)
    orientation: int = 1  # as in EXIF
    profile: bytes | None = field(default=None, repr=False)

    @cached_property
    def _foreground(self) -> NDArray[np.float64]:
        """A sample without the values at its ends that may stand for padding or for no data."""
        step = math.ceil(math.sqrt(self.values.size / _VALUES_MEASURED))
        sample = self.values[::step, ::step].astype(np.float64).ravel()
        sample = sample[np.isfinite(sample)]
        if not sample.size:
            raise PhotoError("It holds no finite values.", "Check the file.")
        below = sample[sample < sample.max()]
        if below.size and 0 < _GAP * np.ptp(below) < sample.max() - below.max():
            sample = below
        above = sample[sample > sample.min()]
        # A mask has only two values, and a blank frame may have only hot pixels above its lowest.
        return above if above.size > sample.size * _OUTLIERS and np.ptp(above) else sample

    @cached_property
    def range(self) -> Range:
        low, high = np.quantile(self._foreground, (_OUTLIERS, 1 - _OUTLIERS), method="nearest")
        return float(low), float(high)

    def in_eight_bits(self, window: Window | None, bit_depths: tuple[int, ...]) -> Image.Image:
        """Without a model's `window` it takes its own, or else a full scale that holds it."""
        if window and self.values.dtype != np.uint8:
            self._check_against(window)
            low, high = window.low, window.high
        else:
            floats, own = self.values.dtype.kind == "f", (min(self.range[0], 0), self.range[1])
            low, high = self.window or full_scale(own, bit_depths, floats) or own
        pixels = _scaled(self.values, low, high)
        if self.values.dtype != np.uint8:
            _mend_hot_pixels(pixels, (self.values >= high) & (self.values > self.range[1]))
        pixels = 255 - pixels if self.inverted else pixels
        if self.opacity is not None:
            white = full_scale((0, float(self.opacity.max())), bit_depths, floats=True)
            pixels = np.dstack([pixels, _scaled(self.opacity, *white or (0, 1))])
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        image.info["icc_profile"] = self.profile
        image.getexif()[ExifTags.Base.Orientation] = self.orientation
        return image

    def _check_against(self, window: Window) -> None:
        (least, most), (low, high) = window.usual, self.range
        margin = 2 * _OVERSHOOT * (most - least)
        outside = (self._foreground < least - margin) | (self._foreground > most + margin)
        if outside.mean() > _MOST_OUTSIDE or high - low < _LEAST_SPREAD * window.narrowest:
            raise PhotoError(
                f"Its values run from {low:g} to {high:g}, far from the model's intensity window "
                f"of {window}, whose training photos run from about {least:g} to {most:g}.",
                "Export it as those were, with the same bit depth and units.",
            )


def full_scale(values: Range, bit_depths: tuple[int, ...], floats: bool) -> Range | None:
    """From 0 to the least white that holds them: sensors often keep fewer bits than their files."""
    (low, high), slack = values, 1 + _OVERSHOOT * floats
    whites = [1] * floats + [2**bits - 1 for bits in bit_depths]
    white = next((white for white in whites if high <= slack * white), None)
    return (0, white) if white and low >= -_OVERSHOOT * high else None


def _mend_hot_pixels(pixels: NDArray[np.uint8], suspects: NDArray[np.bool_]) -> None:
    """Each that is alone takes the median of its neighbours, since a white dot sways a network."""
    rows, columns, channels = suspects.nonzero()
    down, across = np.delete(np.indices((3, 3)).reshape(2, 9, 1) - 1, 4, axis=1)
    padded = np.pad(pixels, [(1, 1), (1, 1), (0, 0)], "reflect") if rows.size else pixels
    neighbours = padded[rows + 1 + down, columns + 1 + across, channels]
    alone = neighbours.max(axis=0) < 255
    pixels[rows[alone], columns[alone], channels[alone]] = np.median(neighbours, axis=0)[alone]


def _scaled(values: NDArray[Any], low: float, high: float) -> NDArray[np.uint8]:
    with np.errstate(over="ignore", invalid="ignore"):
        levels = (values.astype(np.float32) - low) * (255 / (high - low or 1))
    return np.nan_to_num(levels, copy=False).clip(0, 255).round().astype(np.uint8)
