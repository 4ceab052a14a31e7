"""One owner's models, with their uploads and jobs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from veilvit_server import tokens
from veilvit_server.database import Database
from veilvit_server.shards import count_images
from veilvit_server.storage import Storage
from veilvit_server.tables import Job, Model, Shard
from veilvit_shared.errors import ConflictError, KeyMismatchError, NotFoundError, RefusedError
from veilvit_shared.messages import (
    ACTIVE_STATES,
    SPLITS,
    JobInfo,
    JobRequest,
    ModelInfo,
    ModelRequest,
    NetworkSpec,
    Split,
)
from veilvit_shared.network import weights_problem


class Catalogue:
    def __init__(self, database: Database, storage: Storage, owner_id: str) -> None:
        self._database, self.storage, self._owner_id = database, storage, owner_id

    def create(self, name: str, request: ModelRequest) -> ModelInfo:
        """Register a model. Repeating the request changes nothing, so an upload can resume."""
        with self._database.writing() as session:
            model = self._lookup(session, name)
            network = request.network.model_dump()
            if model is None:
                model = Model(
                    owner_id=self._owner_id, name=name, key_id=request.key_id, network=network
                )
                session.add(model)
                session.flush()
            elif (model.key_id, model.network) != (request.key_id, network):
                raise KeyMismatchError(
                    f"The server already has a model {name!r}, made with other keys.",
                    "Choose another name, or delete that model first.",
                )
            return _describe(session, model)

    def find(self, name: str) -> Model:
        with self._database.reading() as session:
            return self._find(session, name)

    def describe(self, name: str) -> ModelInfo:
        with self._database.reading() as session:
            return _describe(session, self._find(session, name))

    def describe_all(self) -> list[ModelInfo]:
        with self._database.reading() as session:
            mine = select(Model).where(Model.owner_id == self._owner_id).order_by(Model.name)
            return [_describe(session, model) for model in session.scalars(mine)]

    def shard_numbers(self, name: str) -> dict[Split, list[int]]:
        with self._database.reading() as session:
            return _shard_numbers(session, self._find(session, name))

    def add_weights(self, model: Model, upload: Path) -> None:
        if problem := weights_problem(NetworkSpec(**model.network), upload):
            raise RefusedError(f"The weights don't fit model {model.name!r}: {problem}.")
        with self._adding(model, "base", upload) as (session, file):
            current = session.get_one(Model, model.id)
            if current.base_file:
                raise ConflictError(f"Model {model.name!r} already has its weights.")
            current.base_file = file

    def add_shard(self, model: Model, split: Split, number: int, upload: Path) -> None:
        images = count_images(NetworkSpec(**model.network), upload)
        with self._adding(model, split, upload) as (session, file):
            place = {"model_id": model.id, "split": split, "number": number}
            if session.scalar(select(Shard).filter_by(**place)):
                raise ConflictError(f"Model {model.name!r} already has {split} shard {number}.")
            session.add(Shard(**place, images=images, file=file))

    def start_job(self, name: str, request: JobRequest) -> ModelInfo:
        with self._database.writing() as session:
            model = self._find(session, name)
            if _active_job(session, model):
                raise ConflictError(
                    f"Model {name!r} is already training.", "Wait for it, or cancel it."
                )
            stored = _shard_numbers(session, model)
            whole = all(set(range(n)) <= set(stored[split]) for split, n in request.shards.items())
            if not (whole and model.base_file):
                raise ConflictError(
                    f"The upload of model {name!r} is not complete.",
                    f"Finish it with `veilvit-owner train --name {name}`.",
                )
            session.add(Job(model_id=model.id, request=request.model_dump()))
            return _describe(session, model)

    def cancel_job(self, name: str) -> ModelInfo:
        with self._database.writing() as session:
            model = self._find(session, name)
            job = _active_job(session, model)
            if job is None:
                raise ConflictError(
                    f"Model {name!r} is not training.", "There is nothing to cancel."
                )
            job.state = "cancelled"
            return _describe(session, model)

    def invite(self, name: str) -> str:
        with self._database.writing() as session:
            return tokens.issue(session, self._owner_id, self._find(session, name))

    def delete(self, name: str) -> Model:
        with self._database.writing() as session:
            model = self._find(session, name)
            session.delete(model)
        self.storage.remove_model(model.id)
        return model

    @contextmanager
    def _adding(self, model: Model, kind: str, upload: Path) -> Iterator[tuple[Session, str]]:
        """Store a file, and keep it only if the block records it."""
        file = self.storage.add(model.id, kind, upload)
        try:
            with self._database.writing() as session:
                if session.get(Model, model.id) is None:
                    raise NotFoundError(f"Model {model.name!r} was deleted during the upload.")
                yield session, file
        except Exception:
            self.storage.remove(file)
            raise

    def _lookup(self, session: Session, name: str) -> Model | None:
        return session.scalar(select(Model).filter_by(owner_id=self._owner_id, name=name))

    def _find(self, session: Session, name: str) -> Model:
        model = self._lookup(session, name)
        if model is None:
            raise NotFoundError(
                f"The server has no model {name!r}.", "`veilvit-owner list` shows what it has."
            )
        return model


def served_file(model: Model) -> str:
    if model.served_file is None:
        raise ConflictError(
            f"Model {model.name!r} is not trained yet.",
            f"Its owner can follow it with `veilvit-owner train --name {model.name}`.",
        )
    return model.served_file


def _active_job(session: Session, model: Model) -> Job | None:
    return session.scalar(select(Job).where(Job.model_id == model.id, Job.state.in_(ACTIVE_STATES)))


def _shard_numbers(session: Session, model: Model) -> dict[Split, list[int]]:
    numbers = select(Shard.number).filter_by(model_id=model.id).order_by(Shard.number)
    return {split: list(session.scalars(numbers.filter_by(split=split))) for split in SPLITS}


def _describe(session: Session, model: Model) -> ModelInfo:
    job = session.scalar(select(Job).filter_by(model_id=model.id).order_by(Job.created.desc()))
    images = select(func.sum(Shard.images)).where(Shard.model_id == model.id)
    return ModelInfo(
        name=model.name,
        key_id=model.key_id,
        network=model.network,
        has_weights=model.base_file is not None,
        images={split: session.scalar(images.where(Shard.split == split)) or 0 for split in SPLITS},
        served=model.served_file is not None,
        job=job
        and JobInfo(
            state=job.state,
            recipe=job.request["recipe"],
            progress=job.progress,
            hardware=job.hardware,
            error=job.error,
        ),
    )
