"""Deciding whether a model needs training, and following its job."""

import time
from typing import NamedTuple

from veilvit_owner.keystore.plan import RecipeName
from veilvit_owner.workflow.owned import OwnedModel, State
from veilvit_owner.workflow.recipes import choose_recipe, name_of
from veilvit_shared import errors
from veilvit_shared.protocol.messages import ACTIVE_STATES, ModelInfo, Recipe

_POLL_SECONDS = 0.3


class Training(NamedTuple):
    """What the owner asks for. Whatever is left out stays as it was."""

    epochs: int | None = None
    recipe: RecipeName | None = None

    def needed(self, state: State, photos: int, changed: bool) -> Recipe | None:
        """The recipe of a new job, unless the latest one is what is asked for."""
        model, plan, epochs = state.contents.model, state.plan, self.epochs
        last_recipe = name_of(job.recipe) if (job := model.job) else plan.recipe
        recipe = self.recipe or last_recipe
        if job and not changed and (job.revision, last_recipe) == (model.revision, recipe):
            last_epochs = None if job.recipe.patience else job.recipe.epochs
            epochs = epochs or last_epochs
            if epochs == last_epochs and job.state not in ("failed", "cancelled"):
                return None
        planned = plan.epochs if recipe == plan.recipe else None  # they suit no other recipe
        return choose_recipe(recipe, state.keys, photos, epochs or planned)


def follow(owned: OwnedModel, model: ModelInfo) -> ModelInfo:
    if model.state not in ACTIVE_STATES:
        owned.reporter.note("Its newest version was trained on just these photos, so none is made.")
    else:
        try:
            model = _until_it_ends(owned)
        except errors.UnreachableError as error:
            hint = f"The job is kept: pick it up with `veilvit-owner train --name {owned.name}`."
            raise errors.UnreachableError(error.message, hint) from None
    newest = model.versions[-1] if model.versions else None
    held_back = newest and newest.number != model.served_version and newest.comparison
    if newest and held_back and held_back.clearly_worse:
        owned.reporter.warn(
            f"Version {newest.number} is kept but not served. It is clearly worse than version "
            f"{held_back.version} on the same validation photos: {held_back.new_accuracy:.3f} "
            f"against {held_back.accuracy:.3f}. "
            f"To serve it anyway, run `veilvit-owner promote {owned.name}`."
        )
    return model


def _until_it_ends(owned: OwnedModel) -> ModelInfo:
    name, reporter, epochs_told = owned.name, owned.reporter, 0
    while (job := (model := owned.remote.describe(name)).job) is not None:
        progress = job.progress
        for result in progress.history[epochs_told:]:
            reporter.note(
                f"Epoch {result.epoch} of {'at most ' * bool(job.recipe.patience)}"
                f"{job.recipe.epochs}: loss {result.train_loss:.3f}, "
                f"validation accuracy {result.validation_accuracy:.3f}"
            )
        epochs_told = len(progress.history)
        task = "Waiting for a trainer" if job.state == "queued" else "Training"
        reporter.progress(task, progress.fraction, progress.seconds_left)
        if job.state == "succeeded":
            return model
        if job.state not in ACTIVE_STATES:
            cause = f"failed: {job.error}" if job.state == "failed" else "was cancelled."
            hint = f"Start it again with `veilvit-owner train --name {name}`."
            raise errors.TrainingError(f"Training of {name!r} {cause}", hint)
        time.sleep(_POLL_SECONDS)
    raise owned.remote.connection.bad_reply("the job has vanished")
