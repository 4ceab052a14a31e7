"""The job queue. A trainer holds a job only while it renews its lease."""

import time
from pathlib import Path
from typing import Any

from sqlalchemy import ScalarSelect, Select, delete, func, select
from sqlalchemy.orm import InstrumentedAttribute, Session, aliased

from veilvit_server.settings import Settings
from veilvit_server.store.files import Files, discard
from veilvit_server.store.tables import Job, Model, Shard, Version, new_id
from veilvit_server.store.versions import network_of, remove_version, serve, versions_of
from veilvit_shared.errors import ConflictError, RefusedError
from veilvit_shared.protocol import messages

MAX_DEATHS = 3
_OTHER_JOB, _OTHER_MODEL = aliased(Job), aliased(Model)


class LeaseLostError(Exception):
    """The job was cancelled, deleted or given to another trainer."""


class Served(messages.Message):
    """The version that a new one is compared with."""

    number: int
    file: str
    network: messages.NetworkSpec
    serving: messages.Serving


class Lease(messages.Message):
    id: str
    job_id: str
    model_id: str
    network: messages.NetworkSpec
    request: messages.JobRequest
    base_file: str
    checkpoint_file: str | None
    shard_files: dict[messages.Split, list[str]]


def active_job(session: Session, model_id: str) -> Job | None:
    return session.scalar(
        select(Job).where(Job.model_id == model_id, Job.state.in_(messages.ACTIVE_STATES))
    )


def queue_job(session: Session, model: Model, recipe: messages.Recipe) -> None:
    """Repeating it while its job is active changes nothing."""
    if job := active_job(session, model.id):
        if messages.Recipe(**job.request["recipe"]) == recipe:
            return
        raise ConflictError(
            f"Model {model.name!r} is already training.", "Wait for it, or cancel it."
        )
    count = select(func.count()).where(Shard.model_id == model.id)
    shards = {split: session.scalar(count.where(Shard.split == split)) for split in messages.SPLITS}
    if not (model.base_file and all(shards.values())):
        raise ConflictError(
            f"The upload of model {model.name!r} is not complete.",
            "Send its weights, and photos for training and for validation.",
        )
    network = messages.NetworkSpec(**model.network)
    if recipe.frozen_blocks >= network.depth:
        raise RefusedError("The recipe freezes every layer.", "Leave one to train.")
    if recipe.answer_in_sets and network.ordered:
        raise RefusedError("Tiles in order can't be read in sets.", "Read them all.")
    session.execute(delete(Job).filter_by(model_id=model.id))
    request = {"recipe": recipe.model_dump(), "shards": shards}
    session.add(job := Job(model_id=model.id, request=request, revision=model.revision, events=[]))
    note(job, "Queued")
    model.touched = time.time()


def note(job: Job, text: str) -> None:
    job.events = [*job.events, {"time": time.time(), "text": text[:2000]}][-messages.MAX_EVENTS :]


def end_job(session: Session, job: Job, state: messages.JobState, text: str) -> None:
    discard(session, job.checkpoint_file)
    job.state, job.lease, job.checkpoint_file = state, None, None
    job.error = text[:2000] if state == "failed" else None
    note(job, f"Failed: {text}" if state == "failed" else text)


class JobQueue:
    def __init__(self, files: Files, settings: Settings) -> None:
        self._files, self._database, self._settings = files, files.database, settings

    def claim(self, hardware: str) -> Lease | None:
        """Take a job that is waiting, or whose trainer has gone silent."""
        with self._database.reading() as session:  # an idle trainer needs no write lock
            if _next_in_turn(session) is None:
                return None
        with self._database.writing() as session:
            job = _next_in_turn(session)
            if job is None:
                return None
            if job.state == "running":
                job.deaths += 1
                note(job, "Its trainer went silent")
            if job.deaths >= MAX_DEATHS:
                cause = f"Its trainer died {MAX_DEATHS} times in a row. It may be out of memory."
                end_job(session, job, "failed", cause)
                return None
            job.state, job.hardware, job.lease = "running", hardware, new_id()
            job.lease_ends = time.time() + self._settings.lease_seconds
            start = "Resumed from a checkpoint" if job.checkpoint_file else "Started"
            note(job, f"{start} on {hardware}")
            model = session.get_one(Model, job.model_id)
            files = select(Shard.file).filter_by(model_id=model.id).order_by(Shard.number)
            return Lease(
                id=job.lease,
                job_id=job.id,
                model_id=model.id,
                network=model.network,
                request=job.request,
                base_file=model.base_file,
                checkpoint_file=job.checkpoint_file,
                shard_files={
                    split: list(session.scalars(files.filter_by(split=split).limit(count)))
                    for split, count in job.request["shards"].items()
                },
            )

    def served(self, lease: Lease) -> Served | None:
        with self._database.reading() as session:
            model = session.get_one(Model, _held(session, lease).model_id)
            found = select(Version).filter_by(model_id=model.id, number=model.served_version)
            if (version := session.scalar(found)) is None:
                return None
            return Served(
                number=version.number,
                file=version.file,
                network=network_of(model, version),
                serving=version.serving,
            )

    def renew(self, lease: Lease, progress: messages.Progress | None) -> None:
        with self._database.writing() as session:
            job = _held(session, lease)
            job.lease_ends = time.time() + self._settings.lease_seconds
            if progress:
                job.progress = progress.model_dump()

    def is_owed_a_turn(self, lease: Lease) -> bool:
        """Whether an owner waits who has fewer jobs running than this job's owner."""
        with self._database.reading() as session:
            if (waiting := _next_in_turn(session)) is None:
                return False
            own, theirs = (
                session.scalar(select(_running_jobs(Model.owner_id)).where(Model.id == model))
                for model in (lease.model_id, waiting.model_id)
            )
            return (theirs or 0) < (own or 0)

    def save_checkpoint(self, lease: Lease, checkpoint: Path) -> None:
        with self._files.adding(lease.model_id, checkpoint) as (session, [file]):
            job = _held(session, lease)
            discard(session, job.checkpoint_file)
            job.checkpoint_file, job.deaths = file, 0

    def give_back(self, lease: Lease, cause: str) -> None:
        with self._database.writing() as session:
            job = _held(session, lease)
            job.state, job.lease = "queued", None
            note(job, cause)

    def fail(self, lease: Lease, cause: str) -> None:
        with self._files.writing() as session:
            end_job(session, _held(session, lease), "failed", cause)

    def publish(
        self,
        lease: Lease,
        weights: Path,
        familiarity: Path,
        progress: messages.Progress,
        serving: messages.Serving,
        images: int,
        comparison: messages.Comparison | None = None,
    ) -> None:
        """Add a version, serve it unless it is clearly worse, and finish the job, in one step."""
        with self._files.adding(lease.model_id, weights, familiarity) as (session, files):
            job = _held(session, lease)
            model = session.get_one(Model, lease.model_id)
            model.last_version += 1
            # The version served until now stays, for queries on their way and for a rollback.
            for old in versions_of(session, model)[::-1][self._settings.kept_versions - 1 :]:
                if old.number != model.served_version:
                    remove_version(session, old)
            version = Version(
                model_id=model.id,
                number=model.last_version,
                file=files[0],
                familiarity_file=files[1],
                progress=progress.model_dump(),
                prepare_after=None if self._settings.precision == "fp32" else 0,
                images=images,
                revision=model.revision,
                classes=lease.network.classes,
                validation_accuracy=progress.best and progress.best.validation_accuracy,
                serving=serving.model_dump(),
                comparison=comparison and comparison.model_dump(),
            )
            session.add(version)
            if comparison and comparison.clearly_worse:
                outcome = f"Kept as version {version.number}, but not served: it is clearly worse"
            else:
                outcome = f"Published as version {version.number}"
                serve(session, model, version)
            job.progress = progress.model_dump()
            end_job(session, job, "succeeded", outcome)


def _next_in_turn(session: Session) -> Job | None:
    """The oldest job of the owner with the fewest running, and then with the longest wait."""
    abandoned = (Job.state == "running") & (Job.lease_ends < time.time())
    last_turn = _of_owner(func.max(_OTHER_JOB.lease_ends), Model.owner_id).scalar_subquery()
    waiting = select(Job).join(Model).where((Job.state == "queued") | abandoned)
    return session.scalar(
        waiting.order_by(_running_jobs(Model.owner_id), last_turn, Job.created).limit(1)
    )


def _running_jobs(owner: InstrumentedAttribute[str]) -> ScalarSelect[Any]:
    running = (_OTHER_JOB.state == "running", _OTHER_JOB.lease_ends >= time.time())
    return _of_owner(func.count(_OTHER_JOB.id), owner).where(*running).scalar_subquery()


def _of_owner(figure: Any, owner: InstrumentedAttribute[str]) -> Select[Any]:
    return select(figure).where(
        _OTHER_JOB.model_id == _OTHER_MODEL.id, _OTHER_MODEL.owner_id == owner
    )


def _held(session: Session, lease: Lease) -> Job:
    job = session.get(Job, lease.job_id)
    if job is None or job.lease != lease.id:
        raise LeaseLostError
    return job
