"""Attack 5: in aligned images, such as faces and forms, a tile's content says where it was."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from veilvit_owner.audit.neighbours import Rehearsal
from veilvit_owner.audit.symmetry import Indices
from veilvit_owner.audit.tile_model import TileModel, describe, fit
from veilvit_shared.cipher.tiling import Pixels, Tiling


class PlacementModel:
    def __init__(
        self, photos: Pixels, tiling: Tiling, steps: int, report: Callable[[float], None]
    ) -> None:
        rehearsal = Rehearsal(photos, tiling)
        self._turns = 8 if tiling.turned else 1
        features = describe(rehearsal.tiles(1, aligned=True)).shape[-1]
        self._model = TileModel(features, tiling.tiles, width=96)

        def next_loss() -> Tensor:
            odds = self._log_odds(rehearsal.tiles(2, aligned=True))
            return -odds[:, :, 0].diagonal(dim1=1, dim2=2).mean()

        fit(self._model, next_loss, steps, report)

    def prior(self, tiles: Pixels) -> NDArray[np.float32]:
        """For one image: (cells, pieces), the log odds that a turned tile belongs in a cell."""
        return self._log_odds(tiles[None])[0].flatten(0, 1).T.contiguous().numpy()

    def _log_odds(self, tiles: Pixels) -> Tensor:
        """(images, tiles, turns, cells)."""
        logits = self._model(describe(tiles)[:, :, : self._turns])
        return logits - torch.logsumexp(logits, dim=(2, 3), keepdim=True)


def likeliest_pieces(prior: NDArray[np.float32]) -> Indices:
    """The piece for each cell, using each tile once."""
    by_tile = prior.reshape(len(prior), len(prior), -1)
    cells, tiles = linear_sum_assignment(by_tile.max(axis=2), maximize=True)
    return tiles * by_tile.shape[2] + by_tile[cells, tiles].argmax(axis=1)
