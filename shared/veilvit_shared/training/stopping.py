"""What the validation so far says: when to stop, and which epoch to keep."""

import math

from veilvit_shared.intervals import Measured
from veilvit_shared.protocol.messages import EpochResult, Recipe

_LEAST_GAIN = 0.03  # of the validation loss


def last_epoch(recipe: Recipe, history: list[EpochResult]) -> int:
    """One more follows when the validation loss has not fallen for `patience` epochs."""
    if recipe.patience is None:
        return recipe.epochs
    least, improved = math.inf, 1
    for result in history:
        in_time = result.epoch <= improved + recipe.patience
        if in_time and result.validation_loss < (1 - _LEAST_GAIN) * least:
            least, improved = result.validation_loss, result.epoch
    return min(improved + recipe.patience + 1, recipe.epochs)


def kept_epoch(history: list[EpochResult], images: int) -> int | None:
    """The latest whose accuracy is within the best one's interval. A lesser lead may be luck."""
    best = max((result.validation_accuracy for result in history), default=0)
    least = Measured.of_share(best, images).low
    return max((r.epoch for r in history if r.validation_accuracy >= least), default=None)
