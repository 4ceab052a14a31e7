"""The training recipes. The server only follows them."""

import math
from typing import get_args

from veilvit_owner.keystore.plan import RecipeName
from veilvit_owner.keystore.records import Keys
from veilvit_shared.errors import InputError
from veilvit_shared.protocol.messages import MAX_EPOCHS, EpochSchedule, Recipe


def check_training(epochs: int | None, recipe: str | None = None) -> None:
    if epochs is not None and not 1 <= epochs <= MAX_EPOCHS:
        raise InputError(f"--epochs can't be {epochs}.", f"Choose 1 to {MAX_EPOCHS}.")
    if recipe not in (None, *get_args(RecipeName)):
        raise InputError(f"Unknown recipe {recipe!r}.", "Choose default or paper.")


def choose_recipe(name: RecipeName, keys: Keys, photos: int, epochs: int | None) -> Recipe:
    if name == "paper":
        return paper_recipe(epochs)
    # Any other model has a mismatch to learn from its first layer on, so nothing can be frozen.
    if keys.network.reads_whole_photos and not (keys.fixed_blocks or keys.fixed_pixels):
        return Recipe(
            epochs=epochs or _epochs(photos, least=1, views=1000),
            batch_size=_batch_size(photos),
            frozen_blocks=keys.network.depth // 2,
            tile_keep=0.5,
        )
    recipe = mismatch_recipe(photos, epochs)
    if keys.network.geometry.has_positions and not keys.network.ordered:  # a ViT in mosaic
        loose_tiles = {"learning_rate": 1.5e-4, "tile_loss": 0.5, "answer_in_sets": True}
        return recipe.model_copy(update=loose_tiles)
    return recipe


def name_of(recipe: Recipe) -> RecipeName:
    return "paper" if recipe == paper_recipe(recipe.epochs) else "default"


def mismatch_recipe(photos: int, epochs: int | None) -> Recipe:
    return Recipe(
        epochs=epochs or _epochs(photos, least=4, views=12_000),
        batch_size=_batch_size(photos),
        learning_rate=7e-5,
        label_smoothing=0.1,
        tile_keep=0.25,
        averaging=0.2,
    )


def paper_recipe(epochs: int | None) -> Recipe:
    """Horio, Nishikawa and Kiya's. Their least rate equals the peak, so the cosine is flat."""
    epochs = epochs or 50
    return Recipe(
        epochs=epochs,
        batch_size=64,
        learning_rate=1e-4,
        head_learning_rate=1e-4,
        head_start="random",
        momentum=0.9,
        schedule=EpochSchedule(warm_up_epochs=epochs // 5, first=0.5, last=1),
        clip_gradients=False,
        weight_decay=5e-4,
    )


def thesis_recipe(epochs: int | None) -> Recipe:
    """Akaya's, from scratch. It names no optimiser or schedule, so this is Adam at one rate."""
    return Recipe(
        epochs=epochs or 100,
        batch_size=16,
        learning_rate=1e-4,
        head_learning_rate=1e-4,
        head_start="random",
        schedule=EpochSchedule(),
        clip_gradients=False,
        weight_decay=0,
        dropout=0.4,
    )


def from_a_zero_head(recipe: Recipe, **more: object) -> Recipe:
    """Its layers are sure to be trained. On a few photos, a fitted head could win alone."""
    return recipe.model_copy(update={"head_start": "zero", "head_learning_rate": 2e-3} | more)


def _batch_size(photos: int) -> int:
    return min(max(photos // 8, 4), 16)  # a few photos must still make several steps


def _epochs(photos: int, least: int, views: int) -> int:
    """Enough epochs for the model to see about `views` images, within bounds."""
    return max(least, min(math.ceil(views / photos), 20))
