"""A model's trained versions, and moving them all to new keys."""

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from veilvit_server.store.files import discard
from veilvit_server.store.jobs import active_job
from veilvit_server.store.tables import File, Model, Shard, Token, Version
from veilvit_shared.errors import ConflictError, NotFoundError
from veilvit_shared.protocol.messages import NetworkSpec


def not_trained(model: Model) -> ConflictError:
    return ConflictError(
        f"Model {model.name!r} is not trained yet.", "Wait until its owner has trained it."
    )


def find_version(session: Session, model: Model, number: int | None) -> Version:
    """By default, the one that is served."""
    if not (number := number or model.served_version):
        raise not_trained(model)
    version = session.scalar(select(Version).filter_by(model_id=model.id, number=number))
    if version is None:
        raise NotFoundError(
            f"Model {model.name!r} has no version {number}.", "Choose one of those that are kept."
        )
    return version


def rotate(session: Session, model: Model, successor: Model) -> None:
    """Take over the key and files of a copy under new keys. Old invitations become stale."""
    old, new = _contents(session, model), _contents(session, successor)
    if active_job(session, model.id):
        raise ConflictError(f"Model {model.name!r} is training.", "Wait for it, or cancel it.")
    is_copy = (
        NetworkSpec(**model.network) == NetworkSpec(**successor.network)
        and old.keys() == new.keys()
    )
    if not (is_copy and successor.base_file and model.key_id != successor.key_id):
        raise ConflictError(
            f"Model {successor.name!r} is not a whole copy of {model.name!r} under new keys.",
            "Send the rest of the copy, and rotate again.",
        )
    for place, row in old.items():
        discard(session, row.file)
        row.file = new[place].file
    discard(session, model.base_file)
    model.base_file, model.key_id = successor.base_file, successor.key_id
    session.execute(update(File).filter_by(model_id=successor.id).values(model_id=model.id))
    session.execute(update(Token).filter_by(model_id=model.id).values(model_id=None))
    session.delete(successor)


def _contents(session: Session, model: Model) -> dict[tuple[str, int], Shard | Version]:
    shards = session.scalars(select(Shard).filter_by(model_id=model.id))
    contents: dict[tuple[str, int], Shard | Version] = {(s.split, s.number): s for s in shards}
    versions = session.scalars(select(Version).filter_by(model_id=model.id))
    return contents | {("version", version.number): version for version in versions}
