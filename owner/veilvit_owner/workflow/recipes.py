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
    if keys.network.reads_whole_photos:
        restricted = keys.fixed_blocks or keys.fixed_pixels
        return (restricted_recipe if restricted else _whole_photo_recipe)(photos, epochs)
    recipe = _scrambled_recipe(photos, epochs)
    if keys.network.geometry.has_positions:  # a ViT in mosaic
        loose_tiles = {"learning_rate": 1.5e-4, "tile_loss": 0.5, "answer_in_sets": True}
        return recipe.model_copy(update=loose_tiles)
    return recipe


def name_of(recipe: Recipe) -> RecipeName:
    return "paper" if recipe == paper_recipe(recipe.epochs) else "default"


def _whole_photo_recipe(photos: int, epochs: int | None) -> Recipe:
    """Few photos get a lower rate, since Adam's steps are as large for few as for many."""
    return _until_level(photos, epochs, patience=1, most=20).model_copy(
        update={"learning_rate": 1e-4 * min(math.sqrt(photos / 1000), 1), "tile_keep": 0.5}
    )


def restricted_recipe(photos: int, epochs: int | None) -> Recipe:
    """The model has the difference between its two keys to learn, which takes every tile."""
    recipe = _until_level(photos, epochs, patience=2, most=50)
    return recipe.model_copy(update={"learning_rate": 1.5e-4})


def _until_level(photos: int, epochs: int | None, patience: int, most: int) -> Recipe:
    """A small set's epochs are short and its validation is noisy, so it is given longer."""
    return Recipe(
        epochs=epochs or most,
        patience=None if epochs else patience * min(math.ceil(500 / photos), 3),
        cool_down=True,
        batch_size=_batch_size(photos),
        label_smoothing=0.1,
        balance_classes=True,
        averaging=0.3 / (epochs or most),
    )


def _scrambled_recipe(photos: int, epochs: int | None) -> Recipe:
    return Recipe(
        epochs=epochs or max(min(math.ceil(12_000 / photos), 20), 4),
        batch_size=_batch_size(photos),
        learning_rate=7e-5,
        label_smoothing=0.1,
        balance_classes=True,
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


def _batch_size(photos: int) -> int:
    return min(max(photos // 8, 4), 16)  # a few photos must still make several steps
