"""The owner's Python API. Modules that need torch are imported only where they are used."""

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from veilvit_client import Client, Photo
from veilvit_owner.data.datasets import Photos
from veilvit_owner.data.in_memory import held_files
from veilvit_owner.data.listing import Dataset, Labelled
from veilvit_owner.keystore.home import Home
from veilvit_owner.keystore.plan import RecipeName
from veilvit_owner.keystore.records import Keys
from veilvit_owner.options import Asked, Options
from veilvit_owner.reporter import Reporter
from veilvit_owner.settings import Settings
from veilvit_owner.workflow.changes import Changes
from veilvit_owner.workflow.evaluation import Evaluation, answer, photos_to_test
from veilvit_owner.workflow.jobs import Training, follow
from veilvit_owner.workflow.owned import OwnedModel
from veilvit_owner.workflow.recipes import check_training
from veilvit_owner.workflow.remote import Remote
from veilvit_owner.workflow.statements import Statement
from veilvit_owner.workflow.upload import push
from veilvit_shared import errors
from veilvit_shared.cipher.invitation import Invitation
from veilvit_shared.cipher.tiling import Tiling
from veilvit_shared.files import refuse_existing
from veilvit_shared.protocol.connection import Connection, checked_url
from veilvit_shared.protocol.messages import InvitationInfo, ModelInfo

if TYPE_CHECKING:
    from veilvit_owner.watermark.registration import Registration


class Owner(AbstractContextManager["Owner"]):
    """The owner of the models that `token` reaches on `server`, with their keys in `home`.

    `allow_http` permits plain HTTP beyond loopback, and `ca_file` names a private authority. Each
    of these five that is left out is read from its VEILVIT_ variable. `reporter` receives notes,
    warnings and progress.

    In every method, `name` is the model's, and `photos` is a folder, zip or table, a pandas frame,
    a sequence of (image, label), a dict of those by split, or a `DataSource`. Bad arguments,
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
        photos: Photos | None = None,
        *,
        name: str,
        options: Asked | None = None,
        epochs: int | None = None,
        recipe: RecipeName | None = None,
    ) -> ModelInfo:
        """The first half of `train`, which later uses these `options`, `epochs` and `recipe`."""
        with (owned := self._owned(name)).changing():
            dataset = None if photos is None else owned.read(photos)
            self._pick_up(owned, dataset, options, epochs, recipe)
            return push(owned, None)

    def add(
        self,
        photos: Photos,
        *,
        name: str,
        epochs: int | None = None,
        detach: bool = False,
        keep_near_duplicates: bool = False,
        keep_shared_layout: bool = False,
    ) -> ModelInfo:
        """Send the photos that a model lacks, and train its next version on old and new.

        It never removes a photo, and a changed label raises InputError. `keep_near_duplicates`
        and `keep_shared_layout` are as in `Options`. `epochs`, `detach` and the errors are as in
        `train`.
        """
        check_training(epochs)
        with (owned := self._owned(name)).changing():
            dataset = owned.read(photos)
            self._statement(owned, keep_near_duplicates, keep_shared_layout).add(dataset)
            model = push(owned, Training(epochs))
        return self._trained(owned, model, detach)

    def sync(
        self,
        photos: Photos,
        *,
        name: str,
        confirm: Callable[[Changes], bool] | None = None,
        epochs: int | None = None,
        detach: bool = False,
        keep_near_duplicates: bool = False,
        keep_shared_layout: bool = False,
    ) -> ModelInfo:
        """Make a model hold just `photos`, with their labels, and train its next version.

        If anything would change, `confirm` is shown it first, and may return False to leave the
        model as it is. `keep_near_duplicates`, `keep_shared_layout`, `epochs` and `detach` are as
        in `add`.
        """
        check_training(epochs)
        with (owned := self._owned(name)).changing():
            statement = self._statement(owned, keep_near_duplicates, keep_shared_layout)
            dataset = owned.read(photos)
            if not statement.sync(dataset, confirm):
                return self.status(name)
            model = push(owned, Training(epochs))
        return self._trained(owned, model, detach)

    def forget(
        self,
        name: str,
        files: str | Path | Iterable[Photo],
        *,
        epochs: int | None = None,
        detach: bool = False,
    ) -> ModelInfo:
        """Erase the photos that were sent from these `files` or folders, which may be gone.

        For photos that were sent from memory, pass those images. It trains a version without them,
        and the versions that learned from them are erased once another is served. A dishonest
        server may keep copies. A file that the model has no record of raises InputError. `epochs`
        and `detach` are as in `train`.
        """
        check_training(epochs)
        with (owned := self._owned(name)).changing():
            with held_files([files] if isinstance(files, str | Path) else files) as paths:
                self._statement(owned).forget(paths)
            model = push(owned, Training(epochs))
        return self._trained(owned, model, detach)

    def train(
        self,
        photos: Photos | None = None,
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
        with (owned := self._owned(name)).changing():
            dataset = None if photos is None else owned.read(photos)
            self._pick_up(owned, dataset, options, epochs, recipe)
            model = push(owned, Training(epochs, recipe))
        return self._trained(owned, model, detach)

    def invite(
        self,
        name: str,
        out: str | Path | None = None,
        *,
        server_url: str | None = None,
        expires: timedelta | None = None,
        label: str | None = None,
    ) -> Invitation:
        """An invitation with a token of its own, saved to `out` if that is given.

        It ends after `expires`, and names `server_url` if clients reach the server elsewhere. Its
        `label`, such as whom it is for, stays in the home.
        """
        server = str(checked_url(server_url)) if server_url else self._remote.connection.server
        if expires is not None and not timedelta() < expires <= timedelta(days=36_500):
            raise errors.InputError("An invitation can't last that long.", "Choose 1s to 36500d.")
        if out is not None:
            refuse_existing(Path(out))
        model, keys = (owned := self._owned(name)).current()
        issued = self._remote.at(model).invite(name, expires.total_seconds() if expires else None)
        if label:
            with owned.changing():
                plan = self.home.plan(name)
                labels = plan.invitations | {issued.id: label.encode(errors="replace").decode()}
                self.home.replace_plan(name, plan.changed(invitations=labels))
        own = self._own_invitation(name, keys)
        made = own.model_copy(update={"id": issued.id, "token": issued.token, "server": server})
        if out is not None:
            made.save(out)
        return made

    def invitations(self, name: str) -> list[InvitationInfo]:
        """A model's invitations, oldest first and without their tokens."""
        labels = self.home.plan(name).invitations if self.home.has(name) else {}
        listed = self._remote.invitations(name)
        return [each.model_copy(update={"label": labels.get(each.id)}) for each in listed]

    def revoke(self, name: str, invitation: str | Path) -> None:
        """End `invitation`, given by its id or its file. Its holder still has the image key."""
        identifier = str(invitation)
        if not re.fullmatch("[0-9a-f]{32}", identifier):
            identifier = str(Invitation.load(invitation).id)
        self._as_it_is(name).revoke(name, identifier)

    def rotate(self, name: str) -> ModelInfo:
        """Move a model to new keys, ending its invitations. In training, it is a ConflictError."""
        from veilvit_owner.workflow.rotation import rotate

        with (owned := self._owned(name)).changing():
            return rotate(owned)

    def rollback(self, name: str, version: int | None = None) -> ModelInfo:
        """Serve another `version` that is kept: by default, the one before the served one."""
        model = self._remote.describe(name)
        earlier = [v.number for v in model.versions if v.number < (model.served_version or 0)]
        if version is None and not earlier:
            raise errors.InputError(
                f"Model {name!r} has no earlier version.",
                f"`veilvit-owner status {name}` lists those that are kept.",
            )
        return self._serve(model, max(earlier) if version is None else version)

    def promote(self, name: str, version: int | None = None) -> ModelInfo:
        """Serve a `version` that is kept: by default the newest, even if it is clearly worse."""
        model = self._remote.describe(name)
        newest = max((each.number for each in model.versions), default=None)
        return self._serve(model, newest if version is None else version)

    def evaluate(
        self, name: str, photos: Photos | None = None, *, version: int | None = None
    ) -> Evaluation:
        """How `version`, or the served one, does on `photos`' test split, or the model's own."""
        return self.compare(name, photos, [self.status(name).version(version).number])[0]

    def compare(
        self, name: str, photos: Photos | None = None, versions: Iterable[int] | None = None
    ) -> list[Evaluation]:
        """`evaluate` for each of `versions`, by default all that are kept."""
        tested = photos_to_test(owned := self._owned(name), photos)
        (model, keys), results = owned.current(), list[Evaluation]()
        chosen = [model.version(each) for each in versions] if versions else model.versions
        for version in chosen or [model.version()]:
            if unknown := set(keys.classes[version.classes :]) & {
                photo.label for photo in tested.photos
            }:
                self._reporter.warn(
                    f"Version {version.number} came before class {min(unknown)!r}, "
                    "so it gets those photos wrong."
                )
            with self._client(name, keys, version.number) as client:
                results.append(
                    answer(client, tested.photos, self._reporter, tested.uploaded).evaluation
                )
        return results

    def report(
        self,
        name: str,
        out: str | Path,
        photos: Photos | None = None,
        *,
        audit: bool = True,
        version: int | None = None,
    ) -> None:
        """Write an HTML page to `out`, on `photos` or the model's own. `audit` takes minutes.

        It is of `version`, or else of the served one.
        """
        from veilvit_owner.reports.model_report import write_report

        model, keys = (owned := self._owned(name)).current()
        chosen = model.version(version)
        with self._client(name, keys, chosen.number) as client:
            write_report(client, model, chosen, owned, photos, Path(out), audit)

    def download(
        self, name: str, out: str | Path, *, decrypt: bool = False, version: int | None = None
    ) -> None:
        """Save `version`, or the served one, to `out`. With `decrypt`, `load_exported` runs it."""
        refuse_existing(Path(out))
        model, keys = self._owned(name).current()
        from veilvit_owner.workflow.export import download

        download(self._remote, name, keys, model.version(version), Path(out), decrypt)
        if decrypt and not keys.network.reads_whole_photos:
            self._reporter.warn("These weights read scrambled tiles, not whole photos.")

    def register_watermark(self, name: str, photos: Photos | None = None) -> "Registration":
        """Make a record that recognises the served version, and a commitment to publish.

        It does not read `photos`.
        """
        model, keys = self._owned(name).current()
        from veilvit_owner.watermark.registration import register

        return register(self._remote, self.home, model, keys, self._reporter)

    def status(self, name: str) -> ModelInfo:
        """A model's versions and its latest job."""
        return self._remote.describe(name)

    def models(self) -> list[ModelInfo]:
        """All of this owner's models on the server."""
        return self._remote.models()

    def cancel(self, name: str) -> ModelInfo:
        """Stop a model's training. If it is not training, that is a ConflictError."""
        return self._as_it_is(name).cancel(name)

    def delete(self, name: str) -> Path | None:
        """Remove a model and its photos from the server. Returns where its keys are now kept."""
        return self._owned(name).delete()

    def _owned(self, name: str) -> OwnedModel:
        return OwnedModel(name, self._remote, self.home, self._reporter)

    def _as_it_is(self, name: str) -> Remote:
        return self._remote.at(self._remote.describe(name))

    def _statement(self, owned: OwnedModel, *keep: bool) -> Statement:
        def check_layout(photos: list[Labelled], tiling: Tiling) -> None:
            from veilvit_owner.audit.template import refuse_shared_layout

            refuse_shared_layout(photos, tiling, self._reporter)

        return Statement(owned, check_layout, *keep)

    def _pick_up(
        self,
        owned: OwnedModel,
        dataset: Dataset | None,
        options: Asked | None,
        epochs: int | None,
        recipe: RecipeName | None,
    ) -> None:
        check_training(epochs, recipe)
        statement = self._statement(owned)
        if dataset and not self.home.has(owned.name):
            chosen = options if isinstance(options, Options) else Options(**options or {})
            statement.first(dataset, chosen, epochs=epochs, recipe=recipe or "default")
        else:
            statement.again(dataset, options)

    def _trained(self, owned: OwnedModel, model: ModelInfo, detach: bool) -> ModelInfo:
        if not all(model.images.values()):
            raise errors.TrainingError(
                f"The change is made, but too few photos are left to train {model.name!r} on."
                + " Its served version learned from the earlier ones." * model.served,
                "Add photos, or delete the model.",
            )
        return self._told_of_erasure(model if detach else follow(owned, model))

    def _serve(self, model: ModelInfo, version: int | None) -> ModelInfo:
        number = model.version(version).number
        return self._told_of_erasure(self._remote.at(model).serve(model.name, number))

    def _told_of_erasure(self, model: ModelInfo) -> ModelInfo:
        if (served := model.served_info) and served.to_erase:
            self._reporter.warn(
                f"Version {served.number} learned from forgotten photos, and is still served. "
                "It is erased as soon as a version without them is."
            )
        return model

    def _client(self, name: str, keys: Keys, version: int) -> Client:
        invitation = self._own_invitation(name, keys)
        # The address was checked when the connection was made.
        return Client(invitation, allow_http=True, home=self.home.root, version=version)

    def _own_invitation(self, name: str, keys: Keys) -> Invitation:
        connection = self._remote.connection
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
            added_classes=len(keys.added_classes),
        )
