"""How a plan differs from what the server holds."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from veilvit_owner.workflow.owned import State


class Change(NamedTuple):
    path: Path
    before: str | None  # its class, if the model holds it
    after: str | None


@dataclass(frozen=True)
class Changes:
    added: list[Change]
    removed: list[Change]
    relabelled: list[Change]
    new_classes: list[str]
    unknown: int  # photos that were sent from another home, and are removed too

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.relabelled or self.unknown)

    def __str__(self) -> str:
        return (
            f"To add: {len(self.added)}. To remove: {len(self.removed) + self.unknown}. "
            f"To relabel: {len(self.relabelled)}."
        )


def changes_of(state: State) -> Changes:
    classes, planned = state.keys.classes, {photo.id for photo in state.plan.photos}
    held = {row.photo: classes[row.label] for row in state.rows if row.photo in planned}
    changes = sorted(
        (
            Change(photo.path, before, after)
            for photo in state.plan.photos
            if (before := held.get(photo.id)) != (after := None if photo.removed else photo.label)
        ),
        key=lambda change: change.path,
    )
    served = classes[: state.contents.model.network.classes]
    return Changes(
        added=[change for change in changes if change.before is None],
        removed=[change for change in changes if change.after is None],
        relabelled=[change for change in changes if None not in change],
        new_classes=sorted({photo.label for photo in state.plan.stated}.difference(served)),
        unknown=sum(row.photo not in planned for row in state.rows),
    )
