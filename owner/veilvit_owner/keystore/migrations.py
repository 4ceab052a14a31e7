"""Reading a plan of version 1, which knew its shards by place and not by checksum."""

from typing import Annotated, Literal

from pydantic import Field, RootModel

from veilvit_owner.keystore.plan import Plan, PlannedPhoto, RecipeName, Row, parse_path, spell_path
from veilvit_owner.keystore.records import Keys
from veilvit_shared.protocol.messages import Contents, Message, Split

_TABLES = (".csv", ".tsv", ".txt")


class _Photo(Message):
    path: str  # from the root of the plan's source, or whole
    sha256: str
    label: int


class _FirstPlan(Message):
    format: Literal["veilvit-upload"] = "veilvit-upload"
    version: Literal[1] = 1
    server: str
    source: str
    contents: list[str]
    keep_near_duplicates: bool
    keep_shared_layout: bool = False
    epochs: int | None
    recipe: RecipeName = "default"
    shards: dict[Split, list[list[_Photo]]]


class StoredPlan(RootModel[Annotated[Plan | _FirstPlan, Field(discriminator="version")]]):
    def upgraded(self, keys: Keys) -> Plan:
        if isinstance(old := self.root, Plan):
            return old
        source = parse_path(old.source)
        in_a_table = source.suffix.lower() in _TABLES and not source.is_dir()
        root, photos, shards = source.parent if in_a_table else source, [], {}
        for split, listed in old.shards.items():
            for number, shard in enumerate(listed):
                # The same ids in every home, so that their plans can be merged.
                rows = [Row(f"{split}/{number}/{n}", each.label) for n, each in enumerate(shard)]
                shards[f"{split}/{number}"] = rows
                photos += [
                    PlannedPhoto(
                        id=row.photo,
                        paths=[spell_path(root / parse_path(photo.path))],
                        sha256=photo.sha256,
                        label=keys.classes[photo.label],
                        split=split,
                    )
                    for row, photo in zip(rows, shard, strict=True)
                ]
        same = old.model_dump(exclude={"version", "shards"})
        return Plan(**same, photos=photos, shards=shards, held=list(shards))


def with_checksums(plan: Plan, contents: Contents) -> Plan:
    """At revision 0, a server still has its shards in the places that the old plan names."""
    if contents.model.revision or not any("/" in place for place in plan.held):
        return plan
    shards = {
        checksum: plan.shards[place]
        for split, checksums in contents.shards.items()
        for number, checksum in enumerate(checksums)
        if len(plan.shards.get(place := f"{split}/{number}", [])) == contents.images.get(checksum)
    }
    return plan.changed(shards=shards, held=list(shards))
