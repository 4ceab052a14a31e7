"""The owner's Python API. Modules that need torch are imported only where they are used."""

import time
from pathlib import Path
from typing import Self

from veilvit_client import Client
from veilvit_owner.datasets import classes_of, contents_digest, find_dataset
from veilvit_owner.evaluation import Evaluation, evaluate
from veilvit_owner.home import Home
from veilvit_owner.options import Options
from veilvit_owner.recipes import default_recipe
from veilvit_owner.records import Keys, parse_path
from veilvit_owner.remote import Remote
from veilvit_owner.reporter import Reporter
from veilvit_owner.settings import Settings
from veilvit_owner.upload import send_missing
from veilvit_shared.connection import Connection, checked_url
from veilvit_shared.errors import (
    ConflictError,
    InputError,
    KeyMismatchError,
    NotFoundError,
    TrainingError,
    UnreachableError,
)
from veilvit_shared.files import refuse_existing
from veilvit_shared.invitation import Invitation
from veilvit_shared.messages import ACTIVE_STATES, MAX_EPOCHS, JobRequest, ModelInfo

_POLL_SECONDS = 0.5


class Owner:
    """An argument left out is read from VEILVIT_SERVER, VEILVIT_TOKEN and so on."""

    def __init__(
        self,
        server: str | None = None,
        token: str | None = None,
        home: str | Path | None = None,
        *,
        allow_http: bool | None = None,
        reporter: Reporter | None = None,
    ) -> None:
        settings = Settings.read(server=server, token=token, home=home, allow_http=allow_http)
        self._token = settings.token.get_secret_value().strip()
        connection = Connection(settings.server, self._token, allow_http=settings.allow_http)
        self._remote = Remote(connection)
        self._reporter = reporter or Reporter()
        self.home = Home(settings.home)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._remote.connection.close()

    def upload(
        self,
        photos: str | Path | None = None,
        *,
        name: str,
        options: Options | None = None,
        epochs: int | None = None,
    ) -> ModelInfo:
        """Make and save keys, then encrypt and send the model and photos. Repeat it to resume."""
        if epochs is not None and not 1 <= epochs <= MAX_EPOCHS:
            raise InputError(f"--epochs can't be {epochs}.", f"Choose 1 to {MAX_EPOCHS}.")
        if photos is not None and not self.home.has(name):
            self._prepare(Path(photos), name, options or Options(), epochs)
        else:
            self._check_same_request(photos, name, options)
        keys, plan = self.home.keys(name), self.home.plan(name)
        root = parse_path(plan.root) if photos is None else Path(photos)
        return send_missing(self._remote, name, keys, plan, root, self._reporter)

    def train(
        self,
        photos: str | Path | None = None,
        *,
        name: str,
        options: Options | None = None,
        epochs: int | None = None,
        detach: bool = False,
    ) -> ModelInfo:
        """Upload, fine-tune and serve. Repeat it, with or without `photos`, to pick it up again.

        A model that is already trained is trained anew only for another number of `epochs`.
        """
        info = self.upload(photos, name=name, options=options, epochs=epochs)
        job = info.job
        same_epochs = job is not None and epochs in (None, job.recipe.epochs)
        if job is None or job.state in ("failed", "cancelled") or not same_epochs:
            keys, plan = self.home.keys(name), self.home.plan(name)
            recipe = default_recipe(
                keys.cipher.tiling.scheme,
                photos=sum(map(len, plan.shards["train"])),
                restricted=bool(keys.fixed_blocks or keys.fixed_pixels),
                epochs=epochs or (job.recipe.epochs if job else plan.epochs),
            )
            shards = {split: len(shards) for split, shards in plan.shards.items()}
            info = self._remote.start_job(name, JobRequest(recipe=recipe, shards=shards))
        try:
            return info if detach else self._follow(name)
        except UnreachableError as error:
            hint = f"The job is kept: pick it up with `veilvit-owner train --name {name}`."
            raise UnreachableError(error.message, hint) from None

    def invite(
        self, name: str, out: str | Path | None = None, *, server_url: str | None = None
    ) -> Invitation:
        """An invitation with a token of its own, saved to `out` if that is given."""
        server = str(checked_url(server_url)) if server_url else self._remote.connection.server
        if out is not None:
            refuse_existing(Path(out))
        keys = self._current_keys(name)
        invitation = _invitation(name, keys, server, self._remote.query_token(name))
        if out is not None:
            invitation.save(Path(out))
        return invitation

    def evaluate(self, name: str, photos: str | Path) -> Evaluation:
        """Accuracy on a folder of class folders, or on its test split if it has splits."""
        dataset = find_dataset(Path(photos))
        dataset.report_passed_over(self._reporter)
        server = self._remote.connection.server
        invitation = _invitation(name, self._current_keys(name), server, self._token)
        with Client(invitation, allow_http=True) as client:  # this address was checked already
            return evaluate(client, dataset.for_testing(), self.home.plan(name), self._reporter)

    def download(self, name: str, out: str | Path, *, decrypt: bool = False) -> None:
        """Save the served weights as safetensors. Decrypted, plain timm loads them."""
        refuse_existing(Path(out))
        keys = self._current_keys(name)
        from veilvit_owner.export import download

        download(self._remote, name, keys, Path(out), decrypt)
        if decrypt and keys.cipher.tiling.scheme == "mosaic":
            self._reporter.warn("These weights read mosaic's tiles side by side, not whole photos.")

    def status(self, name: str) -> ModelInfo:
        return self._remote.describe(name)

    def models(self) -> list[ModelInfo]:
        return self._remote.models()

    def cancel(self, name: str) -> ModelInfo:
        return self._remote.cancel(name)

    def delete(self, name: str) -> Path | None:
        """Remove a model and its photos from the server. Returns where its keys are now kept."""
        if not self.home.has(name):
            self._remote.delete(name)
            return None
        info, keys = self._remote.find(name), self.home.keys(name)
        if info is not None:
            self._remote.delete(name)
            return self.home.retire(name) if info.key_id == keys.key_id else None
        if (made_for := self.home.plan(name).server) != self._remote.connection.server:
            raise NotFoundError(
                f"This server has no model {name!r}, which was made for {made_for}.",
                f"Pass that as --server. If it is gone, move {self.home.folder(name)} away.",
            )
        self._reporter.warn(f"The server had no model {name!r}, so only its keys were set aside.")
        return self.home.retire(name)

    def _prepare(self, photos: Path, name: str, options: Options, epochs: int | None) -> None:
        dataset = find_dataset(photos)
        classes_of(dataset.for_training()[0], photos)  # the quick checks come before torch loads
        if self._remote.find(name):
            raise ConflictError(
                f"The server already has a model {name!r}, whose keys are not on this machine.",
                "Check --home, or choose another name.",
            )
        from veilvit_owner.preparation import prepare

        server, secret = self._remote.connection.server, self.home.secret()
        self.home.save(name, *prepare(dataset, options, epochs, server, secret, self._reporter))
        self._reporter.note(f"Keys saved in {self.home.folder(name)}. Back them up.")

    def _check_same_request(
        self, photos: str | Path | None, name: str, options: Options | None
    ) -> None:
        keys, plan = self.home.keys(name), self.home.plan(name)
        hint = (
            f"Keys are never overwritten: pick it up with `veilvit-owner train --name {name}`, "
            "choose another name, or delete it first."
        )
        if options and (differences := options.differences(keys, plan)):
            made_with = ", ".join(differences)
            raise InputError(f"Model {name!r} exists with other options ({made_with}).", hint)
        if photos and contents_digest(find_dataset(Path(photos))) != plan.contents:
            raise InputError(f"Model {name!r} already exists, with other photos.", hint)

    def _current_keys(self, name: str) -> Keys:
        info, keys = self._remote.describe(name), self.home.keys(name)
        if info.key_id != keys.key_id:
            raise KeyMismatchError(
                f"Key mismatch: the server's model {name!r} was not made with the keys in "
                f"{self.home.folder(name)}.",
                "Check --server and --home.",
            )
        return keys

    def _follow(self, name: str) -> ModelInfo:
        epochs_told = 0
        while (job := (info := self._remote.describe(name)).job) is not None:
            progress = job.progress
            for result in progress.history[epochs_told:]:
                self._reporter.note(
                    f"Epoch {result.epoch} of {job.recipe.epochs}: loss {result.train_loss:.3f}, "
                    f"validation accuracy {result.validation_accuracy:.3f}"
                )
            epochs_told = len(progress.history)
            task = "Waiting for a trainer" if job.state == "queued" else "Training"
            self._reporter.progress(task, progress.fraction, progress.seconds_left)
            if job.state == "succeeded":
                return info
            if job.state not in ACTIVE_STATES:
                cause = f"failed: {job.error}" if job.state == "failed" else "was cancelled."
                hint = f"Start it again with `veilvit-owner train --name {name}`."
                raise TrainingError(f"Training of {name!r} {cause}", hint)
            time.sleep(_POLL_SECONDS)
        raise self._remote.connection.bad_reply("the job has vanished")


def _invitation(name: str, keys: Keys, server: str, token: str) -> Invitation:
    return Invitation(
        server=server,
        model=name,
        token=token,
        key_id=keys.key_id,
        cipher=keys.cipher,
        classes=keys.classes,
    )
