"""Making the server hold what the plan states, by sending only the difference."""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save

from veilvit_owner.data.photo_files import digest, photo_bytes
from veilvit_owner.keystore.plan import PlannedPhoto, Row, parse_path
from veilvit_owner.keystore.records import Keys
from veilvit_owner.workflow.forgetting import erase_records
from veilvit_owner.workflow.jobs import Training
from veilvit_owner.workflow.owned import OwnedModel, State
from veilvit_shared.cipher.tiling import Pixels
from veilvit_shared.errors import InputError, PhotoError, RevisionError
from veilvit_shared.parallel import in_parallel
from veilvit_shared.photos.reading import encrypt_photo
from veilvit_shared.protocol import messages
from veilvit_shared.protocol.messages import SPLITS, ModelInfo, Split

SHARD_BYTES = 8 * 2**20  # small enough to be quick to send again
_TRIES = 5


class _Shard(NamedTuple):
    split: Split
    checksum: str
    rows: list[Row] | None  # None if another home sent it


def push(owned: OwnedModel, training: Training | None) -> ModelInfo:
    """The change of photos, and the start of any training on them, are one transaction."""
    for _ in range(_TRIES - 1):
        try:
            return _Push(owned).run(training)
        except RevisionError:
            owned.reporter.note(
                "The model changed meanwhile, so the difference is worked out anew."
            )
    return _Push(owned).run(training)


def base_weights(keys: Keys) -> bytes:
    # torch is slow to load, and most commands have no need of it.
    from safetensors.torch import save as save_weights

    from veilvit_owner.workflow.pretrained import encrypted_backbone

    return save_weights(encrypted_backbone(keys))


class _Push:
    def __init__(self, owned: OwnedModel) -> None:
        state = owned.state()
        self._owned, self._name, self._reporter = owned, owned.name, owned.reporter
        self._state = state._replace(keys=self._with_new_classes(state))
        self._remote = owned.remote.at(state.contents.model)
        photos = state.plan.stated
        labels = self._state.keys.labels(photo.label for photo in photos)
        self._unplaced = {photo.id: label for photo, label in zip(photos, labels, strict=True)}

    def run(self, training: Training | None) -> ModelInfo:
        keys, plan, contents = self._state
        shards = {shard.checksum: shard for shard in [*self._held_shards(), *self._new_shards()]}
        by_split = {s: [c for c, shard in shards.items() if shard.split == s] for s in SPLITS}
        known = {checksum: shard.rows for checksum, shard in shards.items() if shard.rows}
        sizes = contents.images | {checksum: len(rows) for checksum, rows in known.items()}
        changed = (by_split, keys.added_classes) != (contents.shards, contents.model.added_classes)
        recipe = None
        if training and all(by_split.values()):
            photos = sum(sizes.get(checksum, 1) for checksum in by_split["train"])
            recipe = training.needed(self._state, photos, changed)
        forgetting = any(photo.forgotten for photo in plan.photos)
        request = messages.ContentsRequest(
            revision=max(plan.revision, contents.model.revision) + 1,
            shards=by_split,
            added_classes=keys.added_classes,
            erase=forgetting or contents.model.revision < plan.erased,  # a backup brought them back
            recipe=recipe,
        )
        plan = plan.changed(shards=plan.shards | known, proposed=list(shards))
        self._owned.home.replace_plan(self._name, plan)
        model = self._remote.change_contents(self._name, request)
        plan = plan.changed(
            revision=max(plan.revision, model.revision), held=list(shards), proposed=None
        )
        plan = erase_records(self._owned.home, self._name, plan) if forgetting else plan
        self._owned.home.replace_plan(self._name, plan)
        return model

    def _with_new_classes(self, state: State) -> Keys:
        """They get the next numbers, so that no number ever changes its meaning."""
        keys = state.keys
        if new := list({photo.label for photo in state.plan.stated}.difference(keys.classes)):
            secrets.SystemRandom().shuffle(new)
            ids = [secrets.token_hex(16) for _ in new]
            grown = {"classes": keys.classes + new, "added_classes": keys.added_classes + ids}
            keys = keys.model_copy(update=grown).with_classes(len(grown["classes"]))
            self._owned.home.replace_keys(self._name, keys)
        return keys

    def _held_shards(self) -> Iterator[_Shard]:
        """The server edits those that have a photo to relabel or to remove."""
        held = [(s, c) for s, checksums in self._state.contents.shards.items() for c in checksums]
        for done, (split, checksum) in enumerate(held, 1):
            if (rows := self._state.plan.shards.get(checksum)) is None:
                yield _Shard(split, checksum, None)
                continue
            labels = [self._unplaced.pop(row.photo, None) for row in rows]
            kept = [Row(r.photo, n) for r, n in zip(rows, labels, strict=True) if n is not None]
            if kept and kept != rows:
                checksum = self._remote.edit_shard(self._name, checksum, labels)
                self._reporter.progress("Changing photos", done / len(held))
            if kept:
                yield _Shard(split, checksum, kept)

    def _new_shards(self) -> Iterator[_Shard]:
        keys, _, contents = self._state
        if self._unplaced:
            if keys.cipher.warning:
                self._reporter.warn(keys.cipher.warning)
            scheme, server = keys.cipher.tiling.scheme, self._remote.connection.server
            self._reporter.note(f"Sending {len(self._unplaced)} photos in {scheme} to {server}")
        if not contents.model.has_weights:
            weights = base_weights(keys.with_classes(contents.model.network.classes))
            self._remote.upload_base(
                self._name, weights, lambda done: self._reporter.progress("Sending the model", done)
            )
        there, batches = {*contents.staged, *contents.images}, self._batches()

        def send(packed: tuple[_Shard, bytes]) -> _Shard:
            if (checksum := packed[0].checksum) not in there:
                self._remote.stage_shard(self._name, checksum, packed[1])
            return packed[0]

        for done, shard in enumerate(in_parallel(send, self._packed(batches), threads=1), 1):
            self._reporter.progress("Sending photos", done / len(batches))
            yield shard

    def _batches(self) -> list[list[PlannedPhoto]]:
        """A removed photo leaves a gap, so that the other shards of an interrupted upload stay."""
        network, placed = self._state.keys.network, {row.photo for row in self._state.rows}
        size = min(SHARD_BYTES // (network.tiles * network.values), messages.MAX_SHARD_IMAGES)
        batches = []
        for split in SPLITS:
            photos = [p for p in self._state.plan.photos if p.split == split and p.id not in placed]
            batches += [photos[start : start + size] for start in range(0, len(photos), size)]
        return [kept for batch in batches if (kept := [p for p in batch if not p.removed])]

    def _packed(self, batches: list[list[PlannedPhoto]]) -> Iterator[tuple[_Shard, bytes]]:
        photos, gone = [photo for batch in batches for photo in batch], []
        encrypted = in_parallel(self._encrypted, photos)
        for batch in batches:
            pairs = [(photo, next(encrypted)) for photo in batch]
            gone += [photo.path for photo, tiles in pairs if tiles is None]
            if found := {photo.id: tiles for photo, tiles in pairs if tiles is not None}:
                rows = [Row(photo, self._unplaced[photo]) for photo in found]
                labels = np.array([row.label for row in rows], np.int64)
                tiles = np.stack(list(found.values()))
                # With a random id, so that no two shards are alike.
                content = save({"tiles": tiles, "labels": labels}, {"id": rows[0].photo})
                yield _Shard(batch[0].split, digest(content), rows), content
        if gone and len(gone) == len(self._state.plan.stated):
            raise InputError(
                f"{gone[0]} has changed or gone, like all the photos of {self._name!r}.",
                "Put them back, or pass the folder's new place, or start again under another name.",
            )
        self._reporter.warn_of_each(
            f"Left out {path}: the server lacks it, and it has changed or gone. "
            "Put it back, or `forget` it."
            for path in gone
        )

    def _encrypted(self, photo: PlannedPhoto) -> Pixels | None:
        for path in map(parse_path, photo.paths):
            with suppress(PhotoError):
                if digest(content := photo_bytes(path)) == photo.sha256:
                    return encrypt_photo(self._state.keys.cipher, content)
        return None
