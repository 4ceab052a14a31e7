"""Telling whether two thumbnails show one scene, and how one lies on the other.

Places are (row, column) from -0.5 to 0.5, so that a map between thumbnails holds at any size.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

from veilvit_shared.cipher.tiling import Pixels

THUMBNAIL = 64
_ALIGNING_STEPS, _LARGE_ERROR = 7, 1
# Correlations of detail, before and after lining up.
_WORTH_A_LOOK = 0.28
_SAME_SCENE = 0.88
# Scans and portraits line up without being copies, and lined up they fill no gaps.
_SAME_PHOTO = 0.96
_LEAST_SHARED_DETAIL = 0.4
_PART, _FURTHEST_PART = 16, 6  # pixels of the thumbnail

Floats = NDArray[np.floating]


class Fingerprint(NamedTuple):
    colours: Floats  # much the same however the photo is shifted or turned
    grey: Pixels


def fingerprint(thumbnail: Pixels) -> Fingerprint:
    red, green, blue = thumbnail.reshape(-1, 3).T.astype(np.float32)
    grey = (red + green + blue) / 3
    levels = np.sort([grey, red - green, green - blue])[:, len(grey) // 12 :: len(grey) // 6]
    levels[0] = (levels[0] - 0.7 * grey.mean()) / 2  # exposure varies within a burst
    return Fingerprint(levels.ravel(), grey.round().astype(np.uint8).reshape(thumbnail.shape[:2]))


class Alignment(NamedTuple):
    """The best way to lay a moving thumbnail on a still one, which may be a poor one."""

    sources: Floats  # (2, 3): from a place in the still one, and 1, to a place in the moving one
    distance: float  # how far it was moved from its pose, in pixels
    still: Floats
    moved: Floats  # NaN where it does not reach

    @property
    def is_same_scene(self) -> bool:
        overlap = ~np.isnan(self.moved)
        still, moved = self.still[overlap], self.moved[overlap]
        likeness = still @ moved / (np.linalg.norm(still) * np.linalg.norm(moved) + 1e-9)
        needed = np.interp(self.distance, (0.3, 1), (_SAME_PHOTO, _SAME_SCENE))
        # One plain shape can be lined up with any other of its kind, so ask for more to match.
        shared = np.sum(still * moved > 0.01) / max(len(still), overlap.size / 2)
        return bool(likeness > needed and (self.distance < 0.2 or shared > _LEAST_SHARED_DETAIL))

    def parts_found(self) -> tuple[int, int]:
        """Of 49 overlapping parts of the scene: how many are clearly in place, and elsewhere."""
        reach, half = 2 * _FURTHEST_PART + 1, _PART // 2
        shape = (THUMBNAIL // half, half) * 2
        padded = np.pad(np.nan_to_num(self.moved), _FURTHEST_PART)
        shifted = sliding_window_view(padded, self.still.shape).reshape(reach**2, *shape)

        def summed(one: Floats, other: Floats) -> Floats:
            quarters = np.einsum("sarbc,sarbc->sab", one, other)
            halves = quarters[:, 1:] + quarters[:, :-1]
            return (halves[..., 1:] + halves[..., :-1]).reshape(len(quarters), -1)

        still = self.still.reshape(1, *shape)
        lengths = np.sqrt(summed(shifted, shifted) * summed(still, still) + 1e-6)
        likeness = summed(shifted, still) / lengths  # (shifts, parts)
        shifts = np.indices((reach, reach)).reshape(2, -1).T - _FURTHEST_PART
        best = shifts[likeness.argmax(axis=0)]
        # A straight edge fits at many shifts, so the best must stand out from those further off.
        rivals = np.where(abs(shifts[:, None] - best).max(axis=2) > 1, likeness, 0).max(axis=0)
        clear = likeness.max(axis=0) > np.maximum(rivals + 0.2, 0.8)
        strayed = abs(best).max(axis=1) > 1
        return int(np.sum(clear & ~strayed)), int(np.sum(clear & strayed))


class Guess(NamedTuple):
    """A pose and a shift that lay a moving thumbnail roughly on a still one."""

    likeness: float
    pose: Floats
    shift: Floats
    posed: Floats
    still: Floats

    def refined(self) -> Alignment:
        """Lucas and Kanade's method finds the slight tilt and zoom of a hand-held shot."""
        sources = np.column_stack([np.eye(2), self.shift])
        slopes = THUMBNAIL * np.reshape(np.gradient(self.still), (2, 1, -1))
        effects = (slopes * _PLACES).reshape(6, -1)  # of each of the map's six numbers
        moved = warped(self.posed, sources)
        for _ in range(_ALIGNING_STEPS):
            unseen = np.isnan(errors := (self.still - moved).ravel())
            errors[unseen] = 0
            # Large errors count for little, so that a subject that has moved can't drag the map.
            weighted = effects * (~unseen / (1 + np.square(errors / _LARGE_ERROR)))
            step = np.linalg.solve(weighted @ effects.T + 1e-3 * np.eye(6), weighted @ errors)
            sources += step.reshape(2, 3)
            moved = warped(self.posed, sources)
        distance = THUMBNAIL * np.hypot(*((sources - np.eye(2, 3)) @ _PLACES)).mean()
        return Alignment(self.pose @ sources, distance, self.still, moved)


class Poses:
    """A moving thumbnail's `detail` under each of some linear maps, (poses, 2, 2)."""

    def __init__(self, moving: Floats, maps: Floats) -> None:
        self._maps = maps
        self._posed = np.stack([warped(moving, np.column_stack([m, (0, 0)])) for m in maps])
        filled = np.nan_to_num(self._posed)
        lengths = np.linalg.norm(filled, axis=(1, 2), keepdims=True) + 1e-9
        self._spectra = np.fft.rfft2(filled / lengths).conj()

    def guess(self, still: Floats, furthest: float) -> Guess | None:
        """With a shift of up to this share of the side, unless they have nothing in common."""
        sums = np.fft.irfft2(np.fft.rfft2(still / (np.linalg.norm(still) + 1e-9)) * self._spectra)
        shifts = np.arange(-int(furthest * THUMBNAIL), int(furthest * THUMBNAIL) + 1)
        allowed = sums[:, shifts][:, :, shifts]
        pose, down, across = np.unravel_index(allowed.argmax(), allowed.shape)
        if (likeness := float(allowed[pose, down, across])) <= _WORTH_A_LOOK:
            return None
        shift = -shifts[[down, across]] / THUMBNAIL
        return Guess(likeness, self._maps[pose], shift, self._posed[pose], still)


def detail(grey: Pixels, crop: float = 1) -> Floats:
    """Edges at a scale that survives re-saving, evened out so that no one outline decides."""
    margin = THUMBNAIL * (1 - crop) / 2
    box = (margin, margin, THUMBNAIL - margin, THUMBNAIL - margin)
    fine = _GAUSSIAN @ np.asarray(Image.fromarray(grey).resize(grey.shape, box=box)) @ _GAUSSIAN.T
    edges = fine - _MEAN_OF_5 @ fine @ _MEAN_OF_5.T
    return edges / (_MEAN_OF_9 @ abs(edges) @ _MEAN_OF_9.T + 1)


def warped(image: NDArray[Any], sources: Floats, fill: float | str = np.nan) -> NDArray[Any]:
    """A square image of any size, moved by a map such as `Alignment.sources`."""
    linear = sources[:, :2]
    offset = len(image) * (sources[:, 2] + 0.5 - linear.sum(axis=1) / 2)
    in_x_and_y = np.column_stack([linear[::-1, ::-1], offset[::-1]]).ravel().tolist()
    how = (Image.Transform.AFFINE, in_x_and_y, Image.Resampling.BILINEAR)
    return np.asarray(Image.fromarray(image).transform(image.shape[:2], *how, fillcolor=fill))


def _blur(weights: Floats) -> Floats:
    """As a matrix, since the client has no scipy."""
    mirrored = np.pad(np.eye(THUMBNAIL), [(len(weights) // 2,) * 2, (0, 0)], "symmetric")
    windows = sliding_window_view(mirrored, len(weights), axis=0)
    return (windows @ weights / weights.sum()).astype(np.float32)


_GAUSSIAN = _blur(np.exp(-(np.arange(-4, 5) ** 2) / 2))
_MEAN_OF_5, _MEAN_OF_9 = _blur(np.ones(5)), _blur(np.ones(9))
_CENTRES = (np.indices((THUMBNAIL, THUMBNAIL)).reshape(2, -1) + 0.5) / THUMBNAIL - 0.5
_PLACES = np.vstack([_CENTRES, np.ones(THUMBNAIL**2)]).astype(np.float32)
