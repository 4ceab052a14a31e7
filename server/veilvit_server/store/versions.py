"""A model's trained versions: which are kept, which is served, and which are erased."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from veilvit_server.store.files import discard
from veilvit_server.store.tables import Model, Version
from veilvit_shared.errors import ConflictError, NotFoundError
from veilvit_shared.protocol.messages import NetworkSpec


def not_trained(model: Model) -> ConflictError:
    return ConflictError(
        f"Model {model.name!r} is not trained yet.", "Wait until its owner has trained it."
    )


def no_model(name: str) -> NotFoundError:
    return NotFoundError(
        f"The server has no model {name!r}.", "Check the name against your models."
    )


def no_version(model: Model, number: int | str) -> NotFoundError:
    return NotFoundError(
        f"Model {model.name!r} has no version {number}.", "Choose one of those that are kept."
    )


def find_version(session: Session, model: Model, number: int | None) -> Version:
    """By default, the one that is served."""
    if not (number := number or model.served_version):
        raise not_trained(model)
    version = session.scalar(select(Version).filter_by(model_id=model.id, number=number))
    if version is None:
        raise no_version(model, number)
    return version


def versions_of(session: Session, model: Model) -> list[Version]:
    """Oldest first."""
    return list(
        session.scalars(select(Version).filter_by(model_id=model.id).order_by(Version.number))
    )


def network_of(model: Model, version: Version) -> NetworkSpec:
    return NetworkSpec(**model.network | {"classes": version.classes})


def serve(session: Session, model: Model, version: Version) -> None:
    """The versions that are to be erased go as soon as another answers in their place."""
    model.served_version = version.number
    if not version.to_erase:
        for other in versions_of(session, model):
            if other.to_erase:
                remove_version(session, other)


def remove_version(session: Session, version: Version) -> None:
    for file in (version.file, version.int8_file, version.familiarity_file):
        discard(session, file)
    session.delete(version)
