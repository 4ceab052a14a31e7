"""Telling whether two thumbnails show one scene, and how one lies on the other.

Places are (row, column) from -0.5 to 0.5, so that a map between thumbnails holds at any size.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

from veilvit_shared.cipher.tiling import Pixels, turn

THUMBNAIL = 64
CROPS = (0.9, 0.8)  # lining up finds only a slight zoom, so it starts from these too
_ALIGNING_STEPS = 7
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
    still: Floats
    moved: Floats  # NaN where it does not reach

    @property
    def is_same_scene(self) -> bool:
        overlap = ~np.isnan(self.moved)
        still, moved = self.still[overlap], self.moved[overlap]
        likeness = still @ moved / (np.linalg.norm(still) * np.linalg.norm(moved) + 1e-9)
        distance = THUMBNAIL * np.hypot(*((self.sources - np.eye(2, 3)) @ _PLACES)).mean()
        needed = np.interp(distance, (0.3, 1), (_SAME_PHOTO, _SAME_SCENE))
        # One plain shape can be lined up with any other of its kind, so ask for more to match.
        shared = np.sum(still * moved > 0.01) / max(len(still), overlap.size / 2)
        return bool(likeness > needed and (distance < 0.2 or shared > _LEAST_SHARED_DETAIL))

    @property
    def stray_parts(self) -> int:
        """How many sixteenths of the scene are clearly there, but somewhere else."""
        across, reach = THUMBNAIL // _PART, 2 * _FURTHEST_PART + 1
        padded = np.pad(np.nan_to_num(self.moved), _FURTHEST_PART)
        shape = (across, _PART, across, _PART)
        parts = self.still.reshape(shape)
        shifted = sliding_window_view(padded, self.still.shape).reshape(reach**2, *shape)
        products, lengths = (
            np.einsum("sarbc,sarbc->sab", shifted, other) for other in (parts[None], shifted)
        )
        likeness = products / np.sqrt(lengths * np.square(parts).sum(axis=(1, 3)) + 1e-6)
        likeness = likeness.reshape(reach**2, -1)
        shifts = np.indices((reach, reach)).reshape(2, -1).T - _FURTHEST_PART
        best = shifts[likeness.argmax(axis=0)]
        # A straight edge fits at many shifts, so the best must stand out from those further off.
        rivals = np.where(abs(shifts[:, None] - best).max(axis=2) > 1, likeness, 0).max(axis=0)
        clear = (likeness.max(axis=0) > 0.8) & (likeness.max(axis=0) > rivals + 0.25)
        return int(np.sum(clear & (abs(best).max(axis=1) > 1)))


def align(moving: Floats, still: Floats, furthest: float, turns: int = 1) -> Alignment | None:
    """For the `detail` of two thumbnails, unless they have plainly nothing in common.

    It tries shifts of up to the share `furthest` of the side, under the first so many `turns`.
    """
    poses = turn(np.stack([moving] * turns), np.arange(turns))
    sums = np.fft.irfft2(np.fft.rfft2(still) * np.fft.rfft2(poses).conj())
    shifts = np.arange(-int(furthest * THUMBNAIL), int(furthest * THUMBNAIL) + 1)
    allowed = sums[:, shifts][:, :, shifts]
    pose, down, across = np.unravel_index(allowed.argmax(), allowed.shape)
    if allowed.max() <= _WORTH_A_LOOK * np.linalg.norm(still) * np.linalg.norm(moving):
        return None
    # Lucas and Kanade's method refines the shift into the tilt and zoom of a hand-held shot.
    sources = np.column_stack([np.eye(2), -shifts[[down, across]] / THUMBNAIL])
    slopes = THUMBNAIL * np.reshape(np.gradient(still), (2, 1, -1))
    effects = (slopes * _PLACES).reshape(6, -1).T  # of each of the map's six numbers
    moved = _warped(poses[pose], sources)
    for _ in range(_ALIGNING_STEPS):
        seen = ~np.isnan(errors := (still - moved).ravel())
        known = effects[seen]
        step = np.linalg.solve(known.T @ known + 1e-3 * np.eye(6), known.T @ errors[seen])
        sources += step.reshape(2, 3)
        moved = _warped(poses[pose], sources)
    return Alignment(sources, still, moved)


def detail(grey: Pixels, crop: float = 1) -> Floats:
    """Edges at a scale that survives re-saving, evened out so that no one outline decides."""
    margin = THUMBNAIL * (1 - crop) / 2
    box = (margin, margin, THUMBNAIL - margin, THUMBNAIL - margin)
    fine = _GAUSSIAN @ np.asarray(Image.fromarray(grey).resize(grey.shape, box=box)) @ _GAUSSIAN.T
    edges = fine - _MEAN_OF_5 @ fine @ _MEAN_OF_5.T
    return edges / (_MEAN_OF_9 @ abs(edges) @ _MEAN_OF_9.T + 1)


def _warped(image: Floats, sources: Floats) -> Floats:
    linear = sources[:, :2]
    offset = THUMBNAIL * (sources[:, 2] + 0.5 - linear.sum(axis=1) / 2)
    in_x_and_y = np.column_stack([linear[::-1, ::-1], offset[::-1]]).ravel().tolist()
    how = (Image.Transform.AFFINE, in_x_and_y, Image.Resampling.BILINEAR)
    return np.asarray(Image.fromarray(image).transform(image.shape, *how, fillcolor=np.nan))


def _blur(weights: Floats) -> Floats:
    """As a matrix, since the client has no scipy."""
    mirrored = np.pad(np.eye(THUMBNAIL), [(len(weights) // 2,) * 2, (0, 0)], "symmetric")
    windows = sliding_window_view(mirrored, len(weights), axis=0)
    return (windows @ weights / weights.sum()).astype(np.float32)


_GAUSSIAN = _blur(np.exp(-(np.arange(-4, 5) ** 2) / 2))
_MEAN_OF_5, _MEAN_OF_9 = _blur(np.ones(5)), _blur(np.ones(9))
_CENTRES = (np.indices((THUMBNAIL, THUMBNAIL)).reshape(2, -1) + 0.5) / THUMBNAIL - 0.5
_PLACES = np.vstack([_CENTRES, np.ones(THUMBNAIL**2)]).astype(np.float32)
