"""The steps of `train`, `add`, `sync` and `forget` that state a model's photos, up to `push`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from veilvit_owner.data.conventions import plain_spelling
from veilvit_owner.data.datasets import classes_of, contents_digest, file_digests
from veilvit_owner.data.listing import Dataset, Labelled
from veilvit_owner.keystore.plan import Row, spell_path
from veilvit_owner.options import Asked, Options, differences
from veilvit_owner.workflow import forgetting
from veilvit_owner.workflow.changes import Changes, changes_of
from veilvit_owner.workflow.owned import CATCH_UP, OwnedModel, State
from veilvit_owner.workflow.planning import Restated, Restatement, as_labelled, relocated
from veilvit_shared.cipher.tiling import Tiling
from veilvit_shared.errors import ConflictError, InputError
from veilvit_shared.protocol.messages import ModelRequest
from veilvit_shared.terminal import abridged


@dataclass(frozen=True)
class Statement:
    """Its methods are called while the model is locked. Each saves the plan, or changes nothing."""

    owned: OwnedModel
    check_layout: Callable[[list[Labelled], Tiling], None]
    keep_near_duplicates: bool = False
    keep_shared_layout: bool = False

    def first(self, dataset: Dataset, options: Options, **settings: object) -> None:
        name, remote, home, reporter = self.owned
        classes_of(dataset.for_training()[0], dataset.source)  # quick checks, before torch loads
        if remote.find(name):
            raise ConflictError(
                f"The server already has a model {name!r}, whose keys are not on this machine.",
                "Check --home, or choose another name.",
            )
        from veilvit_owner.workflow.preparation import prepare

        settings["server"] = remote.connection.server
        keys, plan, prints = prepare(dataset, options, home.secret(), reporter, **settings)
        if options.refuses_shared_layout:
            self.check_layout(as_labelled(plan.photos), keys.cipher.tiling)
        home.save(name, keys, plan, prints)
        reporter.note(f"Keys saved in {home.folder(name)}. Back them up.")
        self._register()

    def again(self, dataset: Dataset | None, options: Asked | None) -> None:
        """Pick a model up. Until its first upload is through, its photos may still change."""
        name, home = self.owned.name, self.owned.home
        if options and (own := ", ".join(differences(options, home.keys(name), home.plan(name)))):
            raise InputError(
                f"Model {name!r} exists with other options ({own}).",
                f"Keys are never overwritten: pick it up with `veilvit-owner train --name {name}`, "
                "choose another name, or delete it first.",
            )
        self._register()
        if dataset is None:
            return
        state, digests = self.owned.state(), file_digests(dataset)
        if contents_digest(digests, dataset.source) in state.plan.contents:
            self.owned.reporter.note(str(dataset))
            plan = relocated(state.plan, digests)
            moved = plan.photos != state.plan.photos and len(plan.contents) == 1
            return home.replace_plan(
                name, plan.changed(source=spell_path(dataset.source)) if moved else plan
            )
        unfinished = not (state.contents.model.job or state.contents.model.revision)
        if not (unfinished and {p.sha256 for p in state.plan.photos} & set(digests.values())):
            raise InputError(
                f"Model {name!r} already exists, with other photos.",
                f"`veilvit-owner add --name {name}` sends new ones, and `sync` also removes and "
                "relabels. Or choose another name.",
            )
        self._save(self._restated(state, dataset, whole=True))

    def add(self, dataset: Dataset) -> None:
        state, reporter = self.owned.state(), self.owned.reporter
        restated = self._restated(state, dataset, whole=False)
        changes = changes_of(state._replace(plan=restated.plan))
        spellings = {plain_spelling(photo.label): photo.label for photo in state.plan.stated}
        for label in changes.new_classes:
            if (alike := spellings.get(plain_spelling(label), label)) != label:
                raise InputError(
                    f"Class {label!r} differs from {alike!r} only in case or spacing.",
                    "Name it alike. To keep both, give all the photos to `veilvit-owner sync`.",
                )
        held = len(state.rows) + sum(state.unknown.values())
        reporter.note(f"New photos: {len(changes.added)}. The server holds {held} already.")
        if 0 < restated.unlisted < len(state.plan.stated):
            reporter.warn(
                f"{restated.unlisted} of the model's photos are not in {dataset.source}, "
                "and stay. `add` never removes: `sync` and `forget` do."
            )
        self._warn(changes, state, "the new ones can't be checked against")
        self._save(restated)

    def sync(self, dataset: Dataset, confirm: Callable[[Changes], bool] | None) -> bool:
        """False if `confirm` declines."""
        state = self.owned.state(overruling=True)
        unknown = {checksum: [Row("", 0)] * images for checksum, images in state.unknown.items()}
        state = state._replace(plan=state.plan.changed(shards=state.plan.shards | unknown))
        restated = self._restated(state, dataset, whole=True)
        changes = changes_of(state._replace(plan=restated.plan))
        self._warn(changes, state)
        if changes and confirm and not confirm(changes):
            return False
        self.owned.reporter.note(str(changes) if changes else "The server holds just these photos.")
        self._save(restated)
        return True

    def forget(self, files: Iterable[Path]) -> None:
        state, reporter = self.owned.state(), self.owned.reporter
        photos = forgetting.find_photos(state.plan, files)
        self.owned.home.replace_plan(self.owned.name, forgetting.marked(state.plan, photos))
        for line in abridged([f"Erasing {photo.path} ({photo.label})" for photo in photos]):
            reporter.note(line)
        self._warn(None, state, "may include copies of these, and stay")
        reporter.warn_of_each(
            f"{photo.path} is still there, so `add` or `sync` on its folder would send it again."
            for photo in photos
            if photo.path.exists()
        )

    def _register(self) -> None:
        """Also with a server that has lost the model, or has cleared an abandoned upload."""
        name, remote = self.owned.name, self.owned.remote
        keys = self.owned.home.keys(name)
        if remote.find(name) is None:
            network = keys.network.with_classes(keys.first_classes)
            remote.create(name, ModelRequest(key_id=keys.key_id, network=network))

    def _restated(self, state: State, dataset: Dataset, *, whole: bool) -> Restated:
        owned, options = self.owned, Options.of(state.keys, state.plan)
        owned.reporter.note(str(dataset))
        thinned = options.leaves_out_near_duplicates and not self.keep_near_duplicates
        restatement = Restatement(dataset, state.keys.cipher.tiling, whole, thinned, owned.reporter)
        restated = restatement.of(state.plan, owned.home.fingerprints(owned.name))
        if restated.new and options.refuses_shared_layout and not self.keep_shared_layout:
            self.check_layout(as_labelled(restated.new), state.keys.cipher.tiling)
        return restated

    def _warn(self, changes: Changes | None, state: State, of_unknown: str = "") -> None:
        if unknown := sum(state.unknown.values()):
            self.owned.reporter.warn(
                f"{unknown} photos were added from another machine, which {of_unknown}. {CATCH_UP}"
            )
        if changes and changes.new_classes:
            self.owned.reporter.warn(
                f"New classes: {', '.join(changes.new_classes)}. Once a version with them is "
                "served, clients need new invitations."
            )

    def _save(self, restated: Restated) -> None:
        self.owned.home.replace_fingerprints(self.owned.name, restated.prints)
        self.owned.home.replace_plan(self.owned.name, restated.plan)
