"""Attack 4's first half: learning which side of which tile lay beside which."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from veilvit_owner.audit.symmetry import FACING, MIRROR, THEN, turned_positions
from veilvit_owner.audit.tile_model import TileModel, describe, fit
from veilvit_owner.method.keys import make_keys
from veilvit_shared.cipher.tiling import Pixels, Tiling

_EDGE, _TEXTURE = 24, 24
_IMAGES_A_STEP = 2
_LARGEST_WINDOW = 10


class Rehearsal:
    """The attacker's own photos, put through the scheme, with the tiles left in place."""

    def __init__(self, photos: Pixels, tiling: Tiling) -> None:
        self._photos, self._random = photos, np.random.default_rng(0)
        self._cipher = make_keys(tiling.model_copy(update={"turned": False}))[1]

    def tiles(self, count: int, *, aligned: bool) -> Pixels:
        """Unless `aligned`, photos are shifted, turned and recoloured, to make more of them."""
        random, tiling = self._random, self._cipher.tiling
        images = self._photos[random.integers(len(self._photos), size=count)]
        if aligned:
            images[:, 0, 0] = random.integers(256, size=(count, 3))  # draws the tints afresh
        else:
            size = tiling.image_size
            for axis in (1, 2):
                lines = abs(np.arange(size) + random.integers(-tiling.cell // 2, tiling.cell // 2))
                lines = size - 1 - abs(size - 1 - lines)
                images = images.take(lines[:: random.choice([-1, 1])], axis=axis)
        tiles, choices = self._cipher.unkeyed_tiles(images)
        if not aligned and random.random() < 0.3:
            tiles = tiles[:, :, random.permutation(3)]
        return tiles[np.arange(count)[:, None], choices.places.argsort(axis=1)]


class NeighbourModel(nn.Module):
    """Embeds the right-hand side of a turned tile. Sides that met in a photo come out alike."""

    def __init__(self, features: int, turned: bool) -> None:
        super().__init__()
        self.turned = turned
        self.sides = TileModel(features, _EDGE + _TEXTURE + 1)
        self.sharpness = nn.Parameter(torch.tensor(1.2))

    def fits(self, near: Tensor, far: Tensor) -> Tensor:
        """Log odds that each near side met each far side."""
        (edge, texture, _), (far_edge, far_texture, far_bias) = (
            sides.split([_EDGE, _TEXTURE, 1], dim=-1) for sides in (near, far)
        )
        ones, far_ones = torch.ones_like(near[..., :1]), torch.ones_like(far_bias)
        lengths, far_lengths = (e.square().sum(-1, keepdim=True) for e in (edge, far_edge))
        # 1 + squared distance, as one product. Its logarithm forgives an edge inside the gap.
        apart = (
            torch.cat([-2 * edge, lengths + 1, ones], -1)
            @ torch.cat([far_edge, far_ones, far_lengths], -1).mT
        )
        signs = torch.tensor([1.0, 1.0, -1.0]).repeat(_TEXTURE // 3)  # a slope meets its opposite
        alike = (
            torch.cat([texture * signs / 4, ones], -1) @ torch.cat([far_texture, far_bias], -1).mT
        )
        return alike - self.sharpness.exp() * apart.clamp_min(0.5).log()

    def scores(self, tiles: Pixels) -> NDArray[np.float32]:
        """For one image: (4 sides, pieces, pieces), where a piece is a tile under one turn."""
        sides = self.sides(describe(tiles[None]))[0]  # (tiles, 8, width)
        turns = np.arange(8 if self.turned else 1)
        tile = torch.arange(len(tiles)).repeat_interleave(len(turns))
        scores = []
        for facing in FACING:
            near = THEN[turns, facing]
            fits = self.fits(
                sides[:, near].flatten(0, 1), sides[:, THEN[near, MIRROR]].flatten(0, 1)
            )
            fits = fits.masked_fill(tile[:, None] == tile, -30)
            # A side has one neighbour, so make the odds add up in both directions.
            for dim in (1, 0, 1, 0):
                fits = fits.log_softmax(dim)
            scores.append(fits + np.log(len(tile)))
        right, left, down, up = scores
        across, along = (right + left.T) / 2, (down + up.T) / 2
        return torch.stack([across, across.T, along, along.T]).numpy()


def train_neighbours(
    photos: Pixels,
    tiling: Tiling,
    steps: int,
    report: Callable[[float], None],
    start: NeighbourModel | None = None,
) -> NeighbourModel:
    rehearsal, random = Rehearsal(photos, tiling), np.random.default_rng(0)
    model = start or NeighbourModel(
        describe(rehearsal.tiles(1, aligned=True)).shape[-1], tiling.turned
    )
    grid = min(tiling.grid, _LARGEST_WINDOW)
    cells = np.arange(tiling.tiles).reshape(tiling.grid, tiling.grid)
    # For each side: the tiles that have a neighbour there, and those neighbours.
    facing = torch.tensor(turned_positions(grid)[FACING]).view(4, grid, grid)
    near, far = facing[..., :-1].flatten(1), facing[..., 1:].flatten(1)
    near_turns, far_turns = (torch.tensor(t)[:, None] for t in (FACING, THEN[FACING, MIRROR]))
    itself = functional.one_hot(near, grid * grid) * -1e4

    def next_loss() -> Tensor:
        top, left = random.integers(tiling.grid - grid + 1, size=2)
        window = cells[top : top + grid, left : left + grid].ravel()
        features = describe(rehearsal.tiles(_IMAGES_A_STEP, aligned=False)[:, window])
        if tiling.turned:
            sides = model.sides(features)
            fits = model.fits(sides[:, near, near_turns].flatten(1, 2), sides.flatten(1, 2))
            fits = fits + itself.flatten(0, 1).repeat_interleave(8, dim=1)
            wanted = far * 8 + far_turns
        else:
            sides = model.sides(features[:, :, FACING]).transpose(1, 2)  # (images, 4, tiles, width)
            fits = model.fits(sides[:, torch.arange(4)[:, None], near], sides[:, [1, 0, 3, 2]])
            fits, wanted = fits + itself, far
        return functional.cross_entropy(
            fits.flatten(0, -2), wanted.flatten().repeat(_IMAGES_A_STEP)
        )

    fit(model, next_loss, steps, report)
    return model
