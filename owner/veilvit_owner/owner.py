"""The owner's Python API. Modules that need torch are imported only where they are used."""

import re
import time
from collections import Counter
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from veilvit_client import Client
from veilvit_owner.data.datasets import classes_of, contents_digest, find_dataset, root_of
from veilvit_owner.keystore.home import Home
from veilvit_owner.keystore.records import Keys, Plan, PlannedPhoto, RecipeName, parse_path
from veilvit_owner.options import Asked, Options, differences
from veilvit_owner.reporter import Reporter
from veilvit_owner.settings import Settings
from veilvit_owner.workflow.evaluation import Evaluation, evaluate
from veilvit_owner.workflow.recipes import check_training, choose_recipe, name_of
from veilvit_owner.workflow.remote import Remote
from veilvit_owner.workflow.upload import send_missing, stored_shards
from veilvit_shared import errors
from veilvit_shared.cipher.invitation import Invitation
from veilvit_shared.files import refuse_existing
from veilvit_shared.protocol.connection import Connection, checked_url
from veilvit_shared.protocol.messages import ACTIVE_STATES, InvitationInfo, JobRequest, ModelInfo

if TYPE_CHECKING:
    from veilvit_owner.watermark.registration import Registration

_POLL_SECONDS = 0.3


class Owner(AbstractContextManager["Owner"]):
    """The owner of the models that `token` reaches on `server`, with their keys in `home`.

    `allow_http` permits plain HTTP beyond loopback, and `ca_file` names a private authority. Each
    of these five that is left out is read from its VEILVIT_ variable. `reporter` receives notes,
    warnings and progress.

    In every method, `name` is the model's, and `photos` is a folder, zip or CSV. Bad arguments,
    missing keys and an `out` that exists raise InputError. A model that the server lacks raises
    NotFoundError, and one under other keys KeyMismatchError. Any call may also raise another
    RefusedError, UnreachableError or BadReplyError.
    """

    def __init__(
        self,
        server: str | None = None,
        token: str | None = None,
        home: str | Path | None = None,
        *,
        allow_http: bool | None = None,
        ca_file: str | Path | None = None,
        reporter: Reporter | None = None,
    ) -> None:
        settings = Settings.read(
            server=server, token=token, home=home, allow_http=allow_http, ca_file=ca_file
        )
        self._token, authority = settings.owner_token(), settings.authority()
        connection = Connection(
            settings.server, self._token, allow_http=settings.allow_http, authority=authority
        )
        self._remote = Remote(connection)
        self._reporter = reporter or Reporter()
        self.home = Home(settings.home)

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection, as leaving a `with` block does."""
        self._remote.connection.close()

    def upload(
        self,
        photos: str | Path | None = None,
        *,
        name: str,
        options: Asked | None = None,
        epochs: int | None = None,
        recipe: RecipeName | None = None,
    ) -> ModelInfo:
        """The first half of `train`, which later uses these `options`, `epochs` and `recipe`."""
        check_training(epochs, recipe)
        if photos is not None and not self.home.has(name):
            chosen = options if isinstance(options, Options) else Options(**options or {})
            self._prepare(Path(photos), name, chosen, epochs=epochs, recipe=recipe or "default")
        else:
            self._check_same(photos, name, options)
            self._finish_rotation(name, self._remote.find(name))
        keys, plan = self.home.keys(name), self.home.plan(name)
        source = parse_path(plan.source) if photos is None else Path(photos)
        return send_missing(self._remote, name, keys, plan, root_of(source), self._reporter)

    def add(
        self,
        photos: str | Path,
        *,
        name: str,
        epochs: int | None = None,
        detach: bool = False,
        keep_near_duplicates: bool = False,
        keep_shared_layout: bool = False,
    ) -> ModelInfo:
        """Send the photos that a model lacks, and train its next version on old and new.

        `keep_near_duplicates` and `keep_shared_layout` are as in `Options`. `epochs`, `detach` and
        the errors are as in `train`.
        """
        check_training(epochs)
        (model, keys), plan = self._current(name), self.home.plan(name)
        dataset = find_dataset(Path(photos))
        stored = Counter(split for split, _ in stored_shards(self._remote, name, plan))
        if model.job:  # forget what an interrupted `add` never sent
            shards = {split: each[: stored[split]] for split, each in plan.shards.items()}
            plan = plan.model_copy(update={"shards": shards})
        from veilvit_owner.workflow.planning import extend

        options = Options.of(keys, plan)
        thinned = options.leaves_out_near_duplicates and not keep_near_duplicates
        grown, earlier = extend(plan, keys, dataset, thinned, self._reporter), set(plan.photos)
        if options.refuses_shared_layout and not keep_shared_layout:
            self._check_layout([each for each in grown.photos if each not in earlier], grown, keys)
        self.home.replace_plan(name, grown)
        return self.train(name=name, epochs=epochs, detach=detach)

    def train(
        self,
        photos: str | Path | None = None,
        *,
        name: str,
        options: Asked | None = None,
        epochs: int | None = None,
        recipe: RecipeName | None = None,
        detach: bool = False,
    ) -> ModelInfo:
        """Upload, fine-tune and serve. Repeat it, with or without `photos`, to pick it up again.

        `options` are fixed when the keys are made; a dict names only some of them. A model that
        is already trained is trained anew only for other `epochs` or another `recipe`, "default"
        or "paper". With `detach`, it returns once the job is queued. It raises TrainingError if
        the job fails or is cancelled, and ConflictError if the name is taken or another job runs.
        """
        info = self.upload(photos, name=name, options=options, epochs=epochs, recipe=recipe)
        keys, plan, job = self.home.keys(name), self.home.plan(name), info.job
        shards = {split: len(shards) for split, shards in plan.shards.items()}
        last_recipe = name_of(job.recipe) if job else plan.recipe
        recipe, is_current = recipe or last_recipe, False
        if job and (job.shards, last_recipe) == (shards, recipe):
            epochs = epochs or job.recipe.epochs
            is_current = epochs == job.recipe.epochs
        if not is_current or info.state in ("failed", "cancelled"):
            count = sum(map(len, plan.shards["train"]))
            planned = plan.epochs if recipe == plan.recipe else None  # they suit no other recipe
            chosen = choose_recipe(recipe, keys, count, epochs or planned)
            info = self._remote.start_job(name, JobRequest(recipe=chosen, shards=shards))
        try:
            return info if detach else self._follow(name)
        except errors.UnreachableError as error:
            hint = f"The job is kept: pick it up with `veilvit-owner train --name {name}`."
            raise errors.UnreachableError(error.message, hint) from None

    def invite(
        self,
        name: str,
        out: str | Path | None = None,
        *,
        server_url: str | None = None,
        expires: timedelta | None = None,
    ) -> Invitation:
        """An invitation with a token of its own, saved to `out` if that is given.

        It ends after `expires`, and names `server_url` if clients reach the server elsewhere.
        """
        server = str(checked_url(server_url)) if server_url else self._remote.connection.server
        if expires is not None and not timedelta() < expires <= timedelta(days=36_500):
            raise errors.InputError("An invitation can't last that long.", "Choose 1s to 36500d.")
        if out is not None:
            refuse_existing(Path(out))
        own = self._own_invitation(name)
        issued = self._remote.invite(name, expires.total_seconds() if expires else None)
        made = own.model_copy(update={"id": issued.id, "token": issued.token, "server": server})
        if out is not None:
            made.save(out)
        return made

    def invitations(self, name: str) -> list[InvitationInfo]:
        """A model's invitations, oldest first and without their tokens."""
        return self._remote.invitations(name)

    def revoke(self, name: str, invitation: str | Path) -> None:
        """End `invitation`, given by its id or its file. Its holder still has the image key."""
        identifier = str(invitation)
        if not re.fullmatch("[0-9a-f]{32}", identifier):
            identifier = str(Invitation.load(invitation).id)
        self._remote.revoke(name, identifier)

    def rotate(self, name: str) -> ModelInfo:
        """Move a model to new keys, ending its invitations. In training, it is a ConflictError."""
        key_id, (model, keys) = self.home.keys(name).key_id, self._current(name)
        if keys.key_id != key_id:  # an earlier rotation has just been finished
            return model
        from veilvit_owner.workflow.rotation import rotate

        return rotate(self._remote, self.home, model, self._reporter)

    def rollback(self, name: str, version: int | None = None) -> ModelInfo:
        """Serve another `version` that is kept: by default, the one before the served one."""
        if version is None:
            info = self._remote.describe(name)
            earlier = [v.number for v in info.versions if v.number < (info.served_version or 0)]
            if not earlier:
                raise errors.InputError(
                    f"Model {name!r} has no earlier version.",
                    f"`veilvit-owner status {name}` lists those that are kept.",
                )
            version = max(earlier)
        return self._remote.serve(name, version)

    def evaluate(self, name: str, photos: str | Path) -> Evaluation:
        """Accuracy on labelled photos, or on their test split if they have splits."""
        dataset = find_dataset(Path(photos))
        dataset.report_passed_over(self._reporter)
        with self._client(name) as client:
            return evaluate(client, dataset.for_testing(), self.home.plan(name), self._reporter)

    def report(
        self, name: str, out: str | Path, photos: str | Path | None = None, *, audit: bool = True
    ) -> None:
        """Write an HTML page to `out`, on `photos` or the model's own. `audit` takes minutes."""
        from veilvit_owner.reports.model_report import write_report

        with self._client(name) as client:
            model, source = self._remote.describe(name), Path(photos) if photos else None
            write_report(client, model, self.home, source, Path(out), audit, self._reporter)

    def download(self, name: str, out: str | Path, *, decrypt: bool = False) -> None:
        """Save the served weights to `out`. With `decrypt`, `load_exported` can run them."""
        refuse_existing(Path(out))
        model, keys = self._current(name)
        from veilvit_owner.workflow.export import download

        download(self._remote, model, keys, Path(out), decrypt)
        if decrypt and not keys.network.reads_whole_photos:
            self._reporter.warn("These weights read scrambled tiles, not whole photos.")

    def register_watermark(self, name: str, photos: str | Path) -> "Registration":
        """Make a record that recognises the served version, and a commitment to publish."""
        keys = self._current(name)[1]
        from veilvit_owner.watermark.registration import register

        return register(self._remote, self.home, name, keys, Path(photos), self._reporter)

    def status(self, name: str) -> ModelInfo:
        """A model's versions and its latest job."""
        return self._remote.describe(name)

    def models(self) -> list[ModelInfo]:
        """All of this owner's models on the server."""
        return self._remote.models()

    def cancel(self, name: str) -> ModelInfo:
        """Stop a model's training. If it is not training, that is a ConflictError."""
        return self._remote.cancel(name)

    def delete(self, name: str) -> Path | None:
        """Remove a model and its photos from the server. Returns where its keys are now kept."""
        if not self.home.has(name):
            self._remote.delete(name)
            return None
        self._finish_rotation(name, info := self._remote.find(name))
        keys = self.home.keys(name)
        if (begun := self.home.next_keys(name)) and self._remote.find(begun.rotation_name):
            self._remote.delete(begun.rotation_name)
        if info is not None:
            self._remote.delete(name)
            return self.home.retire(name) if info.key_id == keys.key_id else None
        if (made_for := self.home.plan(name).server) != self._remote.connection.server:
            raise errors.NotFoundError(
                f"This server has no model {name!r}, which was made for {made_for}.",
                f"Pass that as --server. If it is gone, move {self.home.folder(name)} away.",
            )
        self._reporter.warn(f"The server had no model {name!r}, so only its keys were set aside.")
        return self.home.retire(name)

    def _prepare(self, photos: Path, name: str, options: Options, **planned: object) -> None:
        dataset = find_dataset(photos)
        classes_of(dataset.for_training()[0], photos)  # the quick checks come before torch loads
        if self._remote.find(name):
            raise errors.ConflictError(
                f"The server already has a model {name!r}, whose keys are not on this machine.",
                "Check --home, or choose another name.",
            )
        from veilvit_owner.workflow.preparation import prepare

        server, secret = self._remote.connection.server, self.home.secret()
        keys, plan = prepare(dataset, options, secret, self._reporter, server=server, **planned)
        if options.refuses_shared_layout:
            self._check_layout(plan.photos, plan, keys)
        self.home.save(name, keys, plan)
        self._reporter.note(f"Keys saved in {self.home.folder(name)}. Back them up.")

    def _check_layout(self, photos: list[PlannedPhoto], plan: Plan, keys: Keys) -> None:
        from veilvit_owner.audit.template import refuse_shared_layout
        from veilvit_owner.workflow.planning import as_labelled

        refuse_shared_layout(as_labelled(photos, plan, keys), keys.cipher.tiling, self._reporter)

    def _check_same(self, photos: str | Path | None, name: str, options: Asked | None) -> None:
        keys, plan = self.home.keys(name), self.home.plan(name)
        hint = (
            f"Keys are never overwritten: pick it up with `veilvit-owner train --name {name}`, "
            "choose another name, or delete it first."
        )
        if options and (own := ", ".join(differences(options, keys, plan))):
            raise errors.InputError(f"Model {name!r} exists with other options ({own}).", hint)
        if photos and contents_digest(find_dataset(Path(photos))) not in plan.contents:
            hint = f"Send new ones with `veilvit-owner add --name {name}`, or choose another name."
            raise errors.InputError(f"Model {name!r} already exists, with other photos.", hint)

    def _finish_rotation(self, name: str, model: ModelInfo | None) -> None:
        """Catch up, if the server took the new keys and its reply never came."""
        if model and (begun := self.home.next_keys(name)) and model.key_id == begun.key_id:
            self.home.adopt_next_keys(name)

    def _client(self, name: str) -> Client:
        invitation = self._own_invitation(name)
        return Client(invitation, allow_http=True, home=self.home.root)  # the address was checked

    def _own_invitation(self, name: str) -> Invitation:
        keys, connection = self._current(name)[1], self._remote.connection
        return Invitation(
            version=keys.version,
            server=connection.server,
            authority=connection.authority,
            model=name,
            token=self._token,
            key_id=keys.key_id,
            cipher=keys.cipher,
            guard_bursts=Options.of(keys, self.home.plan(name)).leaves_out_near_duplicates,
            classes=keys.classes,
        )

    def _current(self, name: str) -> tuple[ModelInfo, Keys]:
        self._finish_rotation(name, model := self._remote.describe(name))
        if model.key_id != (keys := self.home.keys(name)).key_id:
            raise errors.KeyMismatchError(
                f"Key mismatch: the server's model {name!r} was not made with the keys in "
                f"{self.home.folder(name)}.",
                "Check --server and --home.",
            )
        return model, keys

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
                raise errors.TrainingError(f"Training of {name!r} {cause}", hint)
            time.sleep(_POLL_SECONDS)
        raise self._remote.connection.bad_reply("the job has vanished")
