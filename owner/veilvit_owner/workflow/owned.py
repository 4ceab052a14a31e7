"""One model, as its keys and plan at home and as the server has it, kept in step."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from veilvit_owner.data.datasets import Photos, as_source, find_dataset
from veilvit_owner.data.listing import Dataset, DataSource
from veilvit_owner.keystore.home import Home
from veilvit_owner.keystore.migrations import with_checksums
from veilvit_owner.keystore.plan import Plan, Row, spell_path
from veilvit_owner.keystore.records import Keys
from veilvit_owner.reporter import Reporter
from veilvit_owner.workflow.forgetting import forget_scenes
from veilvit_owner.workflow.remote import Remote
from veilvit_shared import errors
from veilvit_shared.protocol.messages import Contents, ModelInfo

CATCH_UP = "Run `veilvit-owner export-keys` there, and `import-keys` here."


class State(NamedTuple):
    keys: Keys
    plan: Plan
    contents: Contents

    @property
    def checksums(self) -> list[str]:
        return [checksum for split in self.contents.shards.values() for checksum in split]

    @property
    def rows(self) -> list[Row]:
        """The images that the server holds, as far as the plan knows them."""
        return [row for checksum in self.checksums for row in self.plan.shards.get(checksum, [])]

    @property
    def unknown(self) -> dict[str, int]:
        """The shards that another home sent, with their numbers of images."""
        images = self.contents.images
        return {c: images.get(c, 0) for c in self.checksums if c not in self.plan.shards}


class OwnedModel(NamedTuple):
    name: str
    remote: Remote
    home: Home
    reporter: Reporter

    def changing(self) -> AbstractContextManager[None]:
        return self.home.changing(self.name, self.reporter.note)

    def read(self, photos: Photos) -> Dataset:
        """The model's own folder or table is read as it was last, unless other flags are given."""
        source = as_source(photos)
        if isinstance(source.photos, Path) and self.home.has(self.name):
            plan = self.home.plan(self.name)
            if spell_path(source.photos) == plan.source:
                source = DataSource(source.photos, **plan.layout | source.settings)
        return find_dataset(source, self.reporter)

    def current(self) -> tuple[ModelInfo, Keys]:
        """The model, and its keys with the classes that the server has."""
        model = self.remote.describe(self.name)
        return model, self._keys_of(model).with_classes(model.network.classes)

    def state(self, *, overruling: bool = False) -> State:
        """Unless it is `overruling` them, photos that another home changed are a ConflictError."""
        try:
            contents = self.remote.contents(self.name)
        except errors.NotFoundError as error:
            self.home.keys(self.name)  # a wrong name is more likely
            hint = (
                f"Check --server. To send it again, run `veilvit-owner train --name {self.name}`."
            )
            raise errors.NotFoundError(error.message, hint) from None
        keys, plan = self._keys_of(contents.model), self.home.plan(self.name)
        state = State(keys, plan := with_checksums(plan, contents), contents)
        if contents.model.revision <= plan.revision:  # a lower one was restored from a backup
            return state
        held = set(state.checksums)
        intact = held >= set(plan.held) or (
            plan.proposed is not None and held >= set(plan.proposed)
        )
        if not (intact or overruling):
            raise errors.ConflictError(
                f"The photos of {self.name!r} were changed from another machine.",
                f"{CATCH_UP} Or state all of its photos with `sync`.",
            )
        caught_up = plan.changed(
            revision=contents.model.revision, held=state.checksums, proposed=None
        )
        return state._replace(plan=caught_up)

    def finish_rotation(self, model: ModelInfo | None) -> None:
        """Catch up, if the server took new keys and its reply never came."""

        def taken() -> Keys | None:
            begun = self.home.next_keys(self.name)
            return next((keys for keys in begun if model and keys.key_id == model.key_id), None)

        if model and model.key_id != self.home.keys(self.name).key_id:
            with self.changing():
                if new := taken():
                    self.home.replace_keys(self.name, self.home.keys(self.name).rotated_to(new))

    def delete(self) -> Path | None:
        """Returns where its keys are now kept."""
        name, home, remote = self.name, self.home, self.remote
        with self.changing():
            home.clear_retired(name)
            if not home.has(name):
                remote.at(remote.describe(name)).delete(name)
                return None
            self.finish_rotation(model := remote.find(name))
            if model is not None:
                remote.at(model).delete(name)
                return self._retire() if model.key_id == home.keys(name).key_id else None
            if (made_for := home.plan(name).server) != remote.connection.server:
                raise errors.NotFoundError(
                    f"This server has no model {name!r}, which was made for {made_for}.",
                    f"Pass that as --server. If it is gone, move {home.folder(name)} away.",
                )
            self.reporter.warn(
                f"The server had no model {name!r}, so only its keys were set aside."
            )
            return self._retire()

    def _retire(self) -> Path:
        forget_scenes(self.home, self.name, self.home.plan(self.name).photos)
        return self.home.retire(self.name)

    def _keys_of(self, model: ModelInfo) -> Keys:
        self.finish_rotation(model)
        if model.key_id != (keys := self.home.keys(self.name)).key_id:
            raise errors.KeyMismatchError(
                f"Key mismatch: the server's model {self.name!r} was not made with the keys in "
                f"{self.home.folder(self.name)}.",
                f"Check --server and --home. Was it rotated on another machine? {CATCH_UP}",
            )
        if keys.added_classes[: len(model.added_classes)] != model.added_classes:
            raise errors.ConflictError(
                f"A class was added to {self.name!r} from another machine.", CATCH_UP
            )
        if model.network != keys.network.with_classes(
            keys.first_classes + len(model.added_classes)
        ):
            raise self.remote.connection.bad_reply("it describes another network")
        return keys
