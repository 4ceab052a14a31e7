"""One owner's models. Every lookup goes through here, so an owner never reaches another's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from veilvit_server.settings import MIB, Settings
from veilvit_server.store.files import Files
from veilvit_server.store.jobs import active_job, end_job
from veilvit_server.store.tables import Job, Model, Shard
from veilvit_server.store.versions import no_model, versions_of
from veilvit_shared import errors
from veilvit_shared.nn.architectures import weights_bytes
from veilvit_shared.protocol import messages

_JOB_FIELDS = ("state", "revision", "progress", "hardware", "error", "events")


class Expected(NamedTuple):
    """The key and the revision that a request was made for, where it names them."""

    key_id: str | None = None
    revision: int | None = None

    def check(self, model: Model) -> None:
        if self.key_id not in (None, model.key_id):
            raise errors.KeyMismatchError(
                f"Key mismatch: model {model.name!r} has other keys than this request was made "
                "for. It was rotated or made anew meanwhile.",
                "Bring its keys from the machine where that was done, and try again.",
            )
        if self.revision not in (None, model.revision):
            raise errors.RevisionError(
                f"The photos of model {model.name!r} have changed since this request was made.",
                "Try again.",
            )


class Catalogue:
    def __init__(self, files: Files, settings: Settings, owner_id: str, expected: Expected) -> None:
        self.files, self.settings, self.expected = files, settings, expected
        self._owner_id = owner_id

    @contextmanager
    def reading(self, name: str) -> Iterator[tuple[Session, Model]]:
        with self.files.database.reading() as session:
            yield session, self.find(session, name)

    @contextmanager
    def writing(self, name: str) -> Iterator[tuple[Session, Model]]:
        with self.files.writing() as session:
            yield session, self.find(session, name)

    def find(self, session: Session, name: str) -> Model:
        model = session.scalar(select(Model).filter_by(owner_id=self._owner_id, name=name))
        if model is None:
            raise no_model(name)
        self.expected.check(model)
        return model

    def create(self, name: str, request: messages.ModelRequest) -> messages.ModelInfo:
        """Register a model. Repeating the request changes nothing, so an upload can resume."""
        self.check_size(request.network)
        with self.files.database.writing() as session:
            mine = {model.name: model for model in self._all(session)}
            if name not in mine:
                if len(mine) >= self.settings.owner_models:
                    raise errors.QuotaError(
                        f"You have {len(mine)} models, which is the limit.", "Delete one first."
                    )
                mine[name] = Model(owner_id=self._owner_id, name=name, **request.model_dump())
                session.add(mine[name])
                session.flush()
            elif messages.ModelRequest.model_validate(mine[name], from_attributes=True) != request:
                raise errors.KeyMismatchError(
                    f"The server already has a model {name!r}, made with other keys.",
                    "Choose another name, or delete that model first.",
                )
            return describe(session, mine[name])

    def check_size(self, network: messages.NetworkSpec) -> None:
        if weights_bytes(network) > self.settings.largest_model_mb * MIB:
            raise errors.TooLargeError(
                f"This server takes models of up to {self.settings.largest_model_mb:,} MiB.",
                "Choose a smaller backbone.",
            )

    def describe_all(self) -> list[messages.ModelInfo]:
        with self.files.database.reading() as session:
            return [describe(session, model) for model in self._all(session)]

    def cancel_job(self, name: str) -> messages.ModelInfo:
        with self.writing(name) as (session, model):
            job = active_job(session, model.id)
            if job is None:
                raise errors.ConflictError(
                    f"Model {name!r} is not training.", "There is nothing to cancel."
                )
            end_job(session, job, "cancelled", "Cancelled")
            return describe(session, model)

    def _all(self, session: Session) -> list[Model]:
        mine = select(Model).filter_by(owner_id=self._owner_id).order_by(Model.name)
        return list(session.scalars(mine))


def describe(session: Session, model: Model) -> messages.ModelInfo:
    job = session.scalar(select(Job).filter_by(model_id=model.id))
    versions = versions_of(session, model)
    images = select(func.sum(Shard.images)).where(Shard.model_id == model.id)
    return messages.ModelInfo(
        name=model.name,
        key_id=model.key_id,
        revision=model.revision,
        network=model.network,
        added_classes=model.added_classes,
        has_weights=model.base_file is not None,
        versions=[
            messages.VersionInfo.model_validate(row, from_attributes=True) for row in versions
        ],
        served_version=model.served_version,
        images={
            split: session.scalar(images.where(Shard.split == split)) or 0
            for split in messages.SPLITS
        },
        job=job and messages.JobInfo(**job.request, **{f: getattr(job, f) for f in _JOB_FIELDS}),
    )
