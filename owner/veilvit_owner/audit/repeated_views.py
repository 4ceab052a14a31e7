"""Attack 6: in a near-duplicate the grid falls elsewhere, so its tiles bridge the gaps."""

import io

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from veilvit_owner.audit.symmetry import FACING, MIRROR, THEN, turned_values
from veilvit_shared.photos import read_photo
from veilvit_shared.tiling import Pixels, Tiling

VIEWS = 6
_LARGEST_SHIFT = 0.06
_LEAST_OVERLAP = 2
_WEIGHT = 4


def burst(photo: Pixels, random: np.random.Generator) -> Pixels:
    """Stand-ins for the photo's other shots: shifted by fractions of a pixel, and saved anew."""
    views, size = [], len(photo)
    for _ in range(VIEWS - 1):
        shift = tuple(random.uniform(-_LARGEST_SHIFT, _LARGEST_SHIFT, 2) * size)
        moved = Image.fromarray(photo).rotate(0, Image.Resampling.BICUBIC, translate=shift)
        moved.save(file := io.BytesIO(), "JPEG", quality=92)
        views.append(read_photo(file.getvalue(), size))
    return np.stack(views)


def bridge_scores(tiles: Pixels, other_views: Pixels, tiling: Tiling) -> NDArray[np.float32]:
    """What to add to one view's jigsaw scores, given the other views' tiles."""
    pieces = _all_turns(tiles)
    evidence = np.zeros((len(pieces), len(pieces)), np.float32)  # that q lies right of p
    side, cell = tiling.tile, tiling.cell
    # Mirror images of these shifts are covered, since every turn of every tile is tried.
    shifts = [
        (across, down)
        for across in range(cell - side + _LEAST_OVERLAP, cell // 2 + 1)
        for down in range(min(cell // 2, side - 4) + 1)
    ]
    for view in other_views:
        bridges = _all_turns(view)
        found = [_bridged(pieces, bridges, across, down, cell) for across, down in shifts]
        # The whole view has one shift, which can bridge once across and once down.
        for left, right, sureness in sorted(found, key=lambda f: -np.square(f[2]).sum())[:2]:
            np.add.at(evidence, (left, right), _WEIGHT * sureness)
    turns = np.arange(8)

    def then(turn: int, own_turns: NDArray[np.intp] = turns) -> NDArray[np.intp]:
        return (8 * np.arange(len(tiles))[:, None] + THEN[own_turns, turn]).ravel()

    evidence = evidence + evidence[np.ix_(then(1), then(1))]
    evidence = evidence + evidence[np.ix_(then(MIRROR), then(MIRROR))].T
    allowed = turns if tiling.turned else turns[:1]
    return np.stack([evidence[np.ix_(then(f, allowed), then(f, allowed))] for f in FACING])


def _all_turns(tiles: Pixels) -> Tensor:
    side = tiles.shape[-1]
    turned = tiles.reshape(len(tiles), -1)[:, turned_values(side)]
    return torch.tensor(turned, dtype=torch.float32).reshape(-1, 3, side, side)


def _bridged(
    pieces: Tensor, bridges: Tensor, across: int, down: int, cell: int
) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float32]]:
    """For each bridge: the pieces under its left and right ends, and how clear the match is."""
    side = pieces.shape[-1]
    pieces, bridges = pieces[:, :, down:], bridges[:, :, : side - down]
    left, left_lead = _nearest(bridges[..., : side - across], pieces[..., across:])
    overhang = across + side - cell
    right, right_lead = _nearest(bridges[..., -overhang:], pieces[..., :overhang])
    return left.numpy(), right.numpy(), torch.minimum(left_lead, right_lead).numpy()


def _nearest(strips: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """The closest known strip whatever its tint, and its lead over the runner-up."""
    untinted = ((s - s.mean(dim=(2, 3), keepdim=True)).flatten(1) for s in (strips, known))
    distances, closest = torch.cdist(*untinted).topk(2, largest=False)
    return closest[:, 0], 2 * ((distances[:, 1] + 3) / (distances[:, 0] + 3)).log()
