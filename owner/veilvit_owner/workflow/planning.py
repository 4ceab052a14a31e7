"""Stating which photos a model is to hold: at first, and when they change."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from veilvit_owner.data.datasets import classes_of, contents_digest, file_digests
from veilvit_owner.data.duplicates import Surveyed, find_repeats, survey, without_near_duplicates
from veilvit_owner.data.listing import Dataset, Labelled
from veilvit_owner.data.photo_files import file_digest
from veilvit_owner.data.splits import Selection, divide
from veilvit_owner.keystore.fingerprints import Fingerprints
from veilvit_owner.keystore.plan import Plan, PlannedPhoto, spell_path
from veilvit_owner.reporter import Reporter
from veilvit_shared.cipher.tiling import Tiling
from veilvit_shared.errors import InputError
from veilvit_shared.protocol.messages import SPLITS, Split

# A listed photo is matched with a planned one of the same content: first by the surest sign.
_SIGNS: list[Callable[[str, str], Hashable]] = [
    lambda path, label: path,
    lambda path, label: label,
    lambda path, label: None,
]


class Restated(NamedTuple):
    plan: Plan
    prints: Fingerprints
    new: list[PlannedPhoto]
    unlisted: int  # photos that the model has and the data set does not


def planned(selection: Selection, dataset: Dataset) -> list[PlannedPhoto]:
    return [
        PlannedPhoto(
            id=secrets.token_hex(8),
            paths=[spell_path(photo.path)],
            sha256=photo.sha256,
            label=photo.label,
            split=split,
            group=dataset.groups.get(photo.path, ""),
        )
        for split, photos in selection.items()
        for photo in photos
    ]


def fingerprints_of(photos: Iterable[Surveyed]) -> Fingerprints:
    return {photo.sha256: photo.fingerprint for photo in photos}


def as_labelled(photos: Iterable[PlannedPhoto]) -> list[Labelled]:
    return [Labelled(photo.path, photo.label) for photo in photos]


def relocated(plan: Plan, digests: dict[Labelled, str]) -> Plan:
    """With the places where its photos lie now."""
    found = _matches(plan, digests)
    photos = [p.seen_at(found[p.id].path) if p.id in found else p for p in plan.photos]
    return plan.changed(photos=photos)


@dataclass
class Restatement:
    """A plan brought in line with a data set. No photo ever changes its split."""

    dataset: Dataset
    tiling: Tiling
    whole: bool  # the data set is all that the model is to hold, and not an addition
    thinned: bool  # near-duplicates are left out
    reporter: Reporter

    def of(self, plan: Plan, prints: Fingerprints) -> Restated:
        dataset = self.dataset
        found = _matches(plan, digests := file_digests(dataset))
        unreadable = {spell_path(photo.path) for photo, digest in digests.items() if not digest}
        unlisted = {p.id for p in plan.stated if p.id not in found and p.paths[0] not in unreadable}
        photos = [self._updated(p, found.get(p.id), p.id in unlisted) for p in plan.photos]
        known = {photo.sha256 for photo in photos if not photo.removed}
        unknown = [photo for photo, sha in digests.items() if sha not in known]
        new = survey(unknown, self.reporter, self.tiling)
        prints = prints | self._lacking_fingerprints(
            photos, prints, needed=bool(new) and self.thinned
        )
        added = planned(self._selected(new, photos, prints), dataset) if new else []
        sent = {photo.sha256 for photo in added}
        prints |= fingerprints_of(photo for photo in new if photo.sha256 in sent)
        digest = contents_digest(digests, dataset.source)
        if self.whole:
            plan = plan.changed(
                source=spell_path(dataset.source), layout=dataset.settings, contents=[]
            )
        plan = plan.changed(photos=photos + added, contents=sorted({*plan.contents, digest}))
        self._check_trainable(plan)
        train, validation = ({p.group for p in plan.stated if p.split == s} for s in SPLITS)
        self.reporter.warn_of_each(
            f"Group {group!r} stays on both sides, since no photo changes its split."
            for group in sorted(train & validation & set(dataset.groups.values()))
        )
        return Restated(plan, prints, added, len(unlisted))

    def _updated(self, photo: PlannedPhoto, found: Labelled | None, unlisted: bool) -> PlannedPhoto:
        if found is None:
            return photo.model_copy(update={"removed": True}) if unlisted and self.whole else photo
        if found.label != photo.label and not (self.whole or photo.removed):
            raise InputError(
                f"{found.path} is in class {found.label!r}, but was sent as {photo.label!r}.",
                "`add` changes no label. To relabel it, run `veilvit-owner sync` on all photos.",
            )
        group = self.dataset.groups.get(found.path, photo.group)
        changes = {"label": found.label, "group": group, "removed": False}
        return photo.seen_at(found.path).model_copy(update=changes)

    def _lacking_fingerprints(
        self, photos: list[PlannedPhoto], prints: Fingerprints, needed: bool
    ) -> Fingerprints:
        """A plan of version 1 came without any."""
        lacking = [photo for photo in photos if photo.sha256 not in prints]
        at_hand = {photo.id for photo in lacking if file_digest(photo.path) == photo.sha256}
        gone = [photo for photo in lacking if photo.id not in at_hand and not photo.removed]
        if gone and needed:
            raise InputError(
                f"{gone[0].path} was sent before veilvit kept fingerprints, and has changed or "
                "gone, so the new photos can't be checked for near-duplicates of it.",
                "Put it back or among the new photos, `forget` it, or pass --keep-near-duplicates.",
            )
        readable = as_labelled(photo for photo in lacking if photo.id in at_hand)
        return fingerprints_of(survey(readable, self.reporter, self.tiling))

    def _selected(
        self, new: list[Surveyed], photos: list[PlannedPhoto], prints: Fingerprints
    ) -> Selection:
        earlier = {
            Surveyed(photo.path, photo.label, photo.sha256, prints[photo.sha256]): photo
            for photo in photos
            if photo.sha256 in prints
        }
        if self.thinned:
            new = without_near_duplicates(new, list(earlier), self.reporter)
        copies = find_repeats([*earlier, *new], self.reporter, only_copies=True)
        again = {photo: earlier[copies[photo]] for photo in new if copies.get(photo) in earlier}
        self.reporter.warn_of_each(
            f"Left out {photo.path}: a copy of {first.path}"
            for photo, first in again.items()
            if not first.removed
        )
        held_out = {photo.path for photo in self.dataset.for_training()[1]}
        stated = [photo for photo in photos if not photo.removed]
        validated = any(photo.split == "validation" for photo in stated)
        classes = {photo.label for photo in stated if validated}
        selection: Selection = {split: [] for split in SPLITS}
        groups, sides = self.dataset.groups, self._sides(photos)
        free = [p for p in new if p not in again and groups.get(p.path) not in sides]
        for photo in new:
            if photo not in again and groups.get(photo.path) in sides:
                selection[sides[groups[photo.path]]].append(photo)
        train, own = ([p for p in free if (p.path in held_out) == side] for side in (False, True))
        # A new class needs a validation photo, however small it is.
        divided = divide(train, own, copies, validated_classes=classes, groups=groups)
        for split, chosen in divided.items():
            selection[split] += chosen
        for photo, first in again.items():
            if first.removed:  # in the other split, it would flatter the earlier versions
                selection[first.split].append(photo)
        return selection

    def _sides(self, photos: list[PlannedPhoto]) -> dict[str, Split]:
        """The split of each group that the model has."""
        sides = {photo.group: photo.split for photo in photos if photo.group}
        if sides and not self.dataset.groups:
            self.reporter.warn(
                "The model's photos have groups and the new ones have none, so a group may end up "
                "on both sides. Pass --group-column or --group-by-folder to prevent that."
            )
        return sides

    def _check_trainable(self, plan: Plan) -> None:
        classes_of(as_labelled(plan.stated), self.dataset.source)
        for split in SPLITS:
            if not any(photo.split == split for photo in plan.stated):
                raise InputError(
                    f"This would leave the model with no photos in its {split} split.",
                    "Check the folder, add more photos, or train under a new name.",
                )


def _matches(plan: Plan, digests: dict[Labelled, str]) -> dict[str, Labelled]:
    """The listed photo for each planned one, by its id."""
    found: dict[str, Labelled] = {}
    left = {photo: spell_path(photo.path) for photo in digests}
    for removed in (False, True):
        for sign in _SIGNS:
            waiting = defaultdict(list)
            for photo, path in left.items():
                waiting[digests[photo], sign(path, photo.label)].append(photo)
            for each in plan.photos:
                due = each.removed == removed and not each.forgotten and each.id not in found
                if due and (alike := waiting[each.sha256, sign(each.paths[0], each.label)]):
                    found[each.id] = alike.pop()
                    del left[found[each.id]]
    return found
