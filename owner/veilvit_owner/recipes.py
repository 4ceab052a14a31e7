"""The training recipe for each scheme. The server only follows it."""

import math

from veilvit_owner.records import Keys
from veilvit_shared.messages import Recipe


def default_recipe(keys: Keys, photos: int, epochs: int | None) -> Recipe:
    batch_size = min(max(photos // 8, 4), 16)  # a few photos must still make several steps
    # Any other model has a mismatch to learn from its first layer on, so nothing can be frozen.
    if keys.cipher.tiling.scheme == "paper" and not (keys.fixed_blocks or keys.fixed_pixels):
        return Recipe(
            epochs=epochs or _epochs(photos, least=1, views=1000),
            batch_size=batch_size,
            frozen_blocks=keys.network.depth // 2,
            tile_keep=0.5,
        )
    return Recipe(
        epochs=epochs or _epochs(photos, least=4, views=12_000),
        batch_size=batch_size,
        learning_rate=7e-5,
        label_smoothing=0.1,
        tile_keep=0.25,
        averaging=0.2,
    )


def _epochs(photos: int, least: int, views: int) -> int:
    """Enough epochs for the model to see about `views` images, within bounds."""
    return max(least, min(math.ceil(views / photos), 20))
