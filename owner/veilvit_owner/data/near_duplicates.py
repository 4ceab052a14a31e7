"""Finding copies and burst shots, whose tiles would fill in each other's gaps in mosaic."""

from collections.abc import Callable, Sequence

import numpy as np

from veilvit_shared.photos.scenes import Fingerprint, Poses, detail

_CANDIDATES, _CANDIDATES_FOR_CROPS = 6, 2
_FURTHEST_SHIFT = 0.2
_CROPS = (1, 0.9, 0.8)
_FLIPS = [np.diag([rows, columns]) for rows in (1.0, -1.0) for columns in (1.0, -1.0)]
_TURNS = np.array(_FLIPS + [flip[::-1] for flip in _FLIPS])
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
    from scipy.cluster.hierarchy import DisjointSet  # late, so that every command starts sooner
    from scipy.spatial import KDTree

    if not prints:
        return {}
    groups, first_with = DisjointSet(range(len(prints))), dict[int, int]()
    for number, each in enumerate(prints):
        groups.merge(first_with.setdefault(hash(each.grey.tobytes()), number), number)
    colours = np.array([each.colours for each in prints], np.float64)
    colours[:, 0] += 1e-8 * np.arange(len(prints))  # a tree can't divide equal points
    ranks = range(1, min(_CANDIDATES + 1, len(prints)) + 1)
    distances, nearest = KDTree(colours).query(colours, ranks, eps=0.5, workers=-1)
    change = _COPY_COLOUR_CHANGE if only_copies else _LARGEST_COLOUR_CHANGE
    close = distances < change * colours.shape[1] ** 0.5 / 2
    for a, row in enumerate(nearest):
        poses = None
        for rank, b in enumerate(row[close[a]].tolist()):
            if groups.connected(a, b):
                continue
            poses = poses or Poses(detail(prints[a].grey), _TURNS)
            crops = _CROPS if rank <= _CANDIDATES_FOR_CROPS and not only_copies else _CROPS[:1]
            guesses = (poses.guess(detail(prints[b].grey, c), _FURTHEST_SHIFT) for c in crops)
            if any(guess and guess.refined().is_same_scene for guess in guesses):
                groups.merge(a, b)
        report((a + 1) / len(prints))
    ordered = map(sorted, groups.subsets())
    return {other: first for first, *others in ordered for other in others}
