"""The shards that a model holds. Files are staged first, and one transaction takes them in."""

from collections.abc import Iterable

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from veilvit_server.store.files import discard
from veilvit_server.store.jobs import active_job, end_job, queue_job
from veilvit_server.store.tables import File, Job, Model, Shard, Token
from veilvit_server.store.versions import find_version, serve, versions_of
from veilvit_shared.errors import ConflictError, RefusedError, RevisionError
from veilvit_shared.protocol import messages


def held(session: Session, model: Model) -> list[tuple[Shard, File]]:
    rows = select(Shard, File).join(File, File.id == Shard.file).where(Shard.model_id == model.id)
    return [(shard, file) for shard, file in session.execute(rows.order_by(Shard.number))]


def uploads(session: Session, model: Model, checksum: str | None = None) -> dict[str, File]:
    """The files that have arrived whole, held or staged, by checksum."""
    rows = select(File).filter_by(model_id=model.id, **{"sha256": checksum} if checksum else {})
    whole = rows.where(File.images.is_not(None), File.remove_after.is_distinct_from(0))
    return {str(file.sha256): file for file in session.scalars(whole)}


def by_split(shards: list[tuple[Shard, File]]) -> dict[messages.Split, list[str]]:
    return {
        split: [str(file.sha256) for shard, file in shards if shard.split == split]
        for split in messages.SPLITS
    }


def change(session: Session, model: Model, request: messages.ContentsRequest) -> None:
    """Hold these shards and no others. A job that was working on others starts again."""
    old, job = held(session, model), active_job(session, model.id)
    recipe = request.recipe
    changed = (request.shards, request.added_classes) != (by_split(old), model.added_classes)
    if changed or request.erase:  # an erasure counts, so that its owner can tell if it is undone
        if request.revision <= model.revision:
            raise RefusedError(f"The new revision must be above {model.revision}.")
        if not changed:
            current = update(Job).filter_by(model_id=model.id, revision=model.revision)
            session.execute(current.values(revision=request.revision))
        model.revision = request.revision
    if changed:
        _add_classes(model, request.added_classes)
        _replace_shards(session, model, old, request)
    if changed and job:
        end_job(session, job, "cancelled", "Cancelled, since its photos have changed")
        if recipe is None and all(request.shards.values()):
            recipe = messages.Recipe(**job.request["recipe"])
    _discard_unheld(session, model, of_trainers=changed)
    if request.erase and model.served_version:
        for version in versions_of(session, model):
            version.to_erase = version.learned_from_removed
        serve(session, model, find_version(session, model, None))
    if recipe:
        queue_job(session, model, recipe)


def rotate(session: Session, model: Model, request: messages.RotationRequest) -> None:
    """Swap every file for its copy under a new key. Old invitations become stale."""
    if active_job(session, model.id):
        raise ConflictError(f"Model {model.name!r} is training.", "Wait for it, or cancel it.")
    shards, versions = held(session, model), versions_of(session, model)
    same_shape = [version.number for version in versions] == sorted(request.versions) and all(
        len(old) == len(request.shards[split]) for split, old in by_split(shards).items()
    )
    not_a_copy = ConflictError(
        f"These files are not a whole copy of model {model.name!r} under a new key.",
        "Send the rest of the copy, and rotate again.",
    )
    if not same_shape or request.key_id == model.key_id:
        raise not_a_copy
    files = uploads(session, model)
    replaced = {model.base_file, *(v.file for v in versions), *(s.file for s, _ in shards)}

    def copy(checksum: str, images: int, classes: int | None = None) -> str:
        [file] = _take(files, [checksum])
        if file.images != images or classes not in (None, file.classes):
            raise not_a_copy
        replaced.discard(file.id)
        return file.id

    model.base_file = copy(request.weights, 0)
    for version in versions:
        version.file = copy(request.versions[version.number], 0, version.classes)
    copies = {str(split): iter(checksums) for split, checksums in request.shards.items()}
    for shard, _ in shards:
        shard.file = copy(next(copies[shard.split]), shard.images)
    for file in replaced:
        discard(session, file)
    _discard_unheld(session, model)
    model.key_id = request.key_id
    session.execute(update(Token).filter_by(model_id=model.id).values(model_id=None))


def _add_classes(model: Model, added: list[str]) -> None:
    classes = model.network["classes"] + len(added) - len(model.added_classes)
    if added[: len(model.added_classes)] != model.added_classes or classes > messages.MAX_CLASSES:
        raise RefusedError(f"Classes can only be added, up to {messages.MAX_CLASSES:,} in all.")
    model.network, model.added_classes = model.network | {"classes": classes}, added


def _replace_shards(
    session: Session, model: Model, old: list[tuple[Shard, File]], request: messages.ContentsRequest
) -> None:
    stored, before = uploads(session, model), {file.sha256: shard for shard, file in old}
    kept_images, kept_files = dict.fromkeys(before, 0), set()
    rows = []
    for split, checksums in request.shards.items():
        for number, file in enumerate(_take(stored, checksums)):
            if not file.images or (file.classes or 0) > model.network["classes"]:
                raise RefusedError(f"File {file.sha256} is not a shard of this model's classes.")
            origin, since = file.sha256 if file.sha256 in before else file.source, request.revision
            if origin in before:
                kept_images[origin], since = file.images, before[origin].since
            kept_files.add(file.id)
            place = {"model_id": model.id, "split": split, "number": number}
            rows.append(Shard(**place, images=file.images, file=file.id, since=since))
    for shard, _ in old:
        if shard.file not in kept_files:
            discard(session, shard.file)
    if thinned := [s.since for origin, s in before.items() if kept_images[origin] < s.images]:
        for version in versions_of(session, model):
            version.learned_from_removed |= version.revision >= min(thinned)
    session.execute(delete(Shard).filter_by(model_id=model.id))
    session.add_all(rows)


def _take(files: dict[str, File], checksums: Iterable[str]) -> list[File]:
    taken = []
    for checksum in checksums:
        if checksum not in files:
            raise RevisionError(f"The server has no file {checksum} of this model.", "Send it.")
        files[checksum].remove_after = None
        taken.append(files[checksum])
    return taken


def _discard_unheld(session: Session, model: Model, *, of_trainers: bool = False) -> None:
    """What is staged or still arriving may show a photo that has just been removed."""
    unheld = select(File).where(File.model_id == model.id, File.remove_after > 0)
    for file in session.scalars(unheld).all():
        if of_trainers or file.sha256:
            discard(session, file.id)
