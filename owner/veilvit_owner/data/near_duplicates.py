"""Finding copies and burst shots, whose tiles would fill in each other's gaps in mosaic."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from veilvit_shared.cipher.tiling import TURNS, Pixels
from veilvit_shared.photos.scenes import CROPS, Fingerprint, align, detail

_CANDIDATES, _CANDIDATES_FOR_CROPS = 6, 2
_FURTHEST_SHIFT = 0.2
_LARGEST_COLOUR_CHANGE, _COPY_COLOUR_CHANGE = 25, 3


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
            crops = CROPS if rank <= _CANDIDATES_FOR_CROPS and not only_copies else ()
            if not groups.connected(a, b) and any(
                _same_scene(prints[b].grey, prints[a].grey, crop) for crop in (1, *crops)
            ):
                groups.merge(a, b)
        report((a + 1) / len(prints))
    return {other: min(group) for group in groups.subsets() for other in sorted(group)[1:]}


def _same_scene(first: Pixels, second: Pixels, crop: float) -> bool:
    if np.array_equal(first, second):
        return True
    found = align(detail(second), detail(first, crop), _FURTHEST_SHIFT, TURNS)
    return found is not None and found.is_same_scene
