"""Attack 6: what near-duplicates of one photo give away together."""

import io
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from veilvit_owner.audit.symmetry import FACING, MIRROR, THEN, turned_values
from veilvit_shared.cipher.mosaic import Mosaic
from veilvit_shared.cipher.paper import shuffle_pixels
from veilvit_shared.cipher.tiling import Pixels, Tiling
from veilvit_shared.errors import PhotoError
from veilvit_shared.photos.bursts import BurstGuard
from veilvit_shared.photos.reading import read_photo

VIEWS = 6
HAND_SHAKE = 0.06
_LEAST_OVERLAP = 2
_WEIGHT = 4


def other_shots(photo: Pixels, largest_shift: float, random: np.random.Generator) -> Pixels:
    """Stand-ins for near-duplicates: shifted by up to this share of the side, and saved anew."""
    views, size = [], len(photo)
    for number in range(VIEWS - 1):
        shift = tuple(random.uniform(-largest_shift, largest_shift, 2) * size)
        moved = Image.fromarray(photo).rotate(0, Image.Resampling.BICUBIC, translate=shift)
        moved.save(file := io.BytesIO(), "JPEG", quality=95 - number)
        views.append(read_photo(file.getvalue(), size))
    return np.stack(views)


def guarded(cipher: Mosaic, first: Pixels, shots: Pixels) -> Pixels:
    """The later shots as a client sends them, with the pixel key undone. It may refuse some."""
    guard, sent = BurstGuard(cipher, home=None), []
    for shot in (first, *shots):
        with suppress(PhotoError):
            sent.append(guard.encrypt(shot))
    guard.recent.close()
    tiles, side = shuffle_pixels(np.stack(sent), np.argsort(cipher.value_order)), cipher.tiling.tile
    return tiles.reshape(len(sent), -1, 3, side, side)[1:]


def average(tiles: Pixels, copies: Pixels) -> Pixels:
    """Copies have the same tiles under other tints and grain, so their mean is cleaner."""
    own = torch.tensor(tiles, dtype=torch.float32)
    total = own.clone()
    for view in copies:
        poses = _all_turns(view)
        # Tint weighs little, but it tells flat tiles apart.
        distances, turns = _distances(own, poses, 0.05).unflatten(1, (-1, 8)).min(dim=2)
        rows, matches = linear_sum_assignment(distances)
        total += poses[8 * matches + turns.numpy()[rows, matches]]
    return (total / (len(copies) + 1)).round().byte().numpy()


def averaged_tiling(tiling: Tiling) -> Tiling:
    """The scheme as it looks after `average`."""
    tint = tuple(strength / VIEWS**0.5 for strength in tiling.tint)
    return tiling.model_copy(update={"tint": tint, "grain": tiling.grain / VIEWS**0.5})


def bridge_scores(tiles: Pixels, other_views: Pixels, tiling: Tiling) -> NDArray[np.float32] | None:
    """What shifted views add to one view's jigsaw scores. None if no tile can span a gap."""
    pieces = _all_turns(tiles)
    evidence = np.zeros((len(pieces), len(pieces)), np.float32)  # that q lies right of p
    side, cell = tiling.tile, tiling.cell
    # Mirror images of these shifts are covered, since every turn of every tile is tried.
    shifts = [
        (across, down)
        for across in range(cell - side + _LEAST_OVERLAP, cell // 2 + 1)
        for down in range(min(cell // 2, side - 4) + 1)
    ]
    if not shifts:
        return None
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
    distances, closest = _distances(strips, known, 0).topk(2, largest=False)
    return closest[:, 0], 2 * ((distances[:, 1] + 3) / (distances[:, 0] + 3)).log()


def _distances(first: Tensor, second: Tensor, tint_weight: float) -> Tensor:
    first, second = (t - (1 - tint_weight) * t.mean((2, 3), keepdim=True) for t in (first, second))
    return torch.cdist(first.flatten(1), second.flatten(1))
