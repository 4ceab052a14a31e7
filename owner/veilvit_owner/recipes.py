"""The training recipe for each scheme. The server only follows it."""

import math

from veilvit_shared.messages import Recipe
from veilvit_shared.tiling import Scheme


def default_recipe(scheme: Scheme, photos: int, restricted: bool, epochs: int | None) -> Recipe:
    """`restricted` keys leave the model a mismatch to learn, from its first layer on."""
    batch_size = min(max(photos // 8, 4), 16)  # a few photos must still make several steps
    if scheme == "paper" and not restricted:
        return Recipe(
            epochs=epochs or _epochs(photos, least=2, views=1000),
            batch_size=batch_size,
            layer_decay=0.8,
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
