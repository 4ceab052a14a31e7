"""Finding copies and burst shots, whose tiles would fill in each other's gaps in mosaic."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import fft, ndimage
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from veilvit_shared.cipher.tiling import TURNS, Pixels, turn

THUMBNAIL = 64
_CANDIDATES, _CANDIDATES_FOR_CROPS = 6, 2
_CROPS = (1, 0.9, 0.8)
_LEAST_SHARED_DETAIL = 0.4
_LARGEST_SHIFT = THUMBNAIL // 5
_LARGEST_COLOUR_CHANGE, _COPY_COLOUR_CHANGE = 25, 3
_ALIGNING_STEPS = 7
# Correlations of detail, before and after lining up.
_WORTH_A_LOOK = 0.28
_SAME_SCENE = 0.88
# Scans and portraits line up without being copies, and lined up they fill no gaps.
_SAME_PHOTO = 0.96

Floats = NDArray[np.float32]


class Fingerprint(NamedTuple):
    colours: Floats  # much the same however the photo is shifted or turned
    grey: Pixels


def fingerprint(thumbnail: Pixels) -> Fingerprint:
    red, green, blue = thumbnail.reshape(-1, 3).T.astype(np.float32)
    grey = (red + green + blue) / 3
    levels = np.sort([grey, red - green, green - blue])[:, len(grey) // 12 :: len(grey) // 6]
    levels[0] = (levels[0] - 0.7 * grey.mean()) / 2  # exposure varies within a burst
    return Fingerprint(levels.ravel(), grey.round().astype(np.uint8).reshape(thumbnail.shape[:2]))


def find_near_duplicates(
    prints: Sequence[Fingerprint],
    report: Callable[[float], None] = lambda fraction: None,
    *,
    only_copies: bool = False,
) -> dict[int, int]:
    """For each photo that repeats an earlier one, the first photo of its group.

    A search for `only_copies`, saved again or resized, is far quicker than one for other shots.
    """
    if not prints:
        return {}
    colours = np.array([each.colours for each in prints])
    ranks = range(1, min(_CANDIDATES + 1, len(prints)) + 1)
    distances, nearest = KDTree(colours).query(colours, ranks, eps=0.5, workers=-1)
    change = _COPY_COLOUR_CHANGE if only_copies else _LARGEST_COLOUR_CHANGE
    close = distances < change * colours.shape[1] ** 0.5 / 2
    groups = DisjointSet(range(len(prints)))
    for a, row in enumerate(nearest):
        for rank, b in enumerate(row[close[a]].tolist()):
            zooms = _CROPS if rank <= _CANDIDATES_FOR_CROPS and not only_copies else _CROPS[:1]
            if not groups.connected(a, b) and any(
                _same_scene(_centre(prints[b].grey, zoom), prints[a].grey) for zoom in zooms
            ):
                groups.merge(a, b)
        report((a + 1) / len(prints))
    return {other: min(group) for group in groups.subsets() for other in sorted(group)[1:]}


def _centre(grey: Pixels, share: float) -> Pixels:
    margin = THUMBNAIL * (1 - share) / 2
    box = (margin, margin, THUMBNAIL - margin, THUMBNAIL - margin)
    return np.asarray(Image.fromarray(grey).resize((THUMBNAIL, THUMBNAIL), box=box))


def _same_scene(first: Pixels, second: Pixels) -> bool:
    """Line the two up, under any turn, and compare their detail where they overlap."""
    if np.array_equal(first, second):
        return True
    a, b = _detail(first), _detail(second)
    poses = turn(np.broadcast_to(b, (TURNS, *b.shape)).copy(), np.arange(TURNS))
    sums = fft.irfft2(fft.rfft2(a) * fft.rfft2(poses).conj())
    shifts = np.arange(-_LARGEST_SHIFT, _LARGEST_SHIFT + 1)
    allowed = sums[:, shifts][:, :, shifts]
    pose, down, across = np.unravel_index(allowed.argmax(), allowed.shape)
    if allowed.max() <= _WORTH_A_LOOK * np.linalg.norm(a) * np.linalg.norm(b):
        return False
    moved, distance = _align(poses[pose], a, (int(shifts[down]), int(shifts[across])))
    overlap = ~np.isnan(moved)
    a, moved = a.ravel()[overlap], moved[overlap]
    likeness = a @ moved / (np.linalg.norm(a) * np.linalg.norm(moved) + 1e-9)
    needed = np.interp(distance, (0.3, 1), (_SAME_PHOTO, _SAME_SCENE))
    # One plain shape can be lined up with any other of its kind, so ask for more to match.
    shared_detail = np.sum(a * moved > 0.01) / overlap.size
    return bool(likeness > needed and (distance < 0.2 or shared_detail > _LEAST_SHARED_DETAIL))


def _align(moving: Floats, still: Floats, shift: tuple[int, int]) -> tuple[Floats, float]:
    """Refine a shift into the slight tilt and zoom of a hand-held shot, by Lucas and Kanade.

    Returns the moved pixels, NaN where there are none, and how far they moved on average.
    """
    grid = np.indices(still.shape).reshape(2, -1)
    basis = np.vstack([grid - THUMBNAIL / 2, np.ones(grid.shape[1])])
    slopes = np.reshape(np.gradient(still), (2, 1, -1))
    effects = (slopes * basis).reshape(6, -1).T  # of each of an affine map's six numbers
    sources = grid - np.array(shift, float)[:, None]
    for _ in range(_ALIGNING_STEPS):
        moved = ndimage.map_coordinates(moving, sources, order=1, cval=np.nan)
        seen = ~np.isnan(moved)
        known = effects[seen]
        step = np.linalg.solve(
            known.T @ known + 1e-6 * np.eye(6), known.T @ (still.ravel() - moved)[seen]
        )
        sources += step.reshape(2, 3) @ basis
    return moved, float(np.hypot(*(sources - grid)).mean())


def _detail(grey: Pixels) -> Floats:
    """Edges at a scale that survives re-saving, evened out so that no one outline decides."""
    fine = ndimage.gaussian_filter(grey.astype(np.float32), 1)
    detail = fine - ndimage.uniform_filter(fine, 5)
    return detail / (ndimage.uniform_filter(abs(detail), 9) + 1)
