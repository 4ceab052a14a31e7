"""The job queue. A trainer holds a job only while it renews its lease."""

import time
from pathlib import Path

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from veilvit_server.settings import Settings
from veilvit_server.store.files import Files, discard
from veilvit_server.store.tables import Job, Model, Shard, Version, new_id
from veilvit_shared.protocol import messages

MAX_DEATHS = 3


class LeaseLostError(Exception):
    """The job was cancelled, deleted or given to another trainer."""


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
        """Take the oldest job that is waiting, or whose trainer has gone silent."""
        abandoned = (Job.state == "running") & (Job.lease_ends < time.time())
        oldest = (
            select(Job).where((Job.state == "queued") | abandoned).order_by(Job.created).limit(1)
        )
        with self._database.reading() as session:  # an idle trainer needs no write lock
            if session.scalar(oldest) is None:
                return None
        with self._database.writing() as session:
            job = session.scalar(oldest)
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

    def renew(self, lease: Lease, progress: messages.Progress | None) -> None:
        with self._database.writing() as session:
            job = _held(session, lease)
            job.lease_ends = time.time() + self._settings.lease_seconds
            if progress:
                job.progress = progress.model_dump()

    def save_checkpoint(self, lease: Lease, checkpoint: Path) -> None:
        file = self._reserve(lease, checkpoint)
        with self._files.keeping({file: checkpoint}) as session:
            job = _held(session, lease)
            discard(session, job.checkpoint_file)
            job.checkpoint_file, job.deaths = file, 0

    def give_back(self, lease: Lease) -> None:
        """Requeue a job whose trainer was asked to stop."""
        with self._database.writing() as session:
            job = _held(session, lease)
            job.state, job.lease = "queued", None
            note(job, "Its trainer was stopped")

    def fail(self, lease: Lease, cause: str) -> None:
        with self._files.writing() as session:
            end_job(session, _held(session, lease), "failed", cause)

    def publish(
        self,
        lease: Lease,
        weights: Path,
        int8: Path | None,
        progress: messages.Progress,
        serving: messages.Serving,
        images: int,
    ) -> None:
        """Add a version, serve it and finish the job, all in one step."""
        sources = {self._reserve(lease, path): path for path in (weights, int8) if path}
        file, int8_file, *_ = *sources, None
        with self._files.keeping(sources) as session:
            job = _held(session, lease)
            model = session.get_one(Model, lease.model_id)
            newest = select(func.max(Version.number)).where(Version.model_id == model.id)
            number = (session.scalar(newest) or 0) + 1
            # The version served until now stays, for queries on their way and for a rollback.
            others = select(Version).filter_by(model_id=model.id).order_by(Version.number.desc())
            for old in session.scalars(others.offset(self._settings.kept_versions - 1)).all():
                if old.number != model.served_version:
                    discard(session, old.file)
                    discard(session, old.int8_file)
                    session.delete(old)
            version = Version(
                model_id=model.id,
                number=number,
                file=file,
                int8_file=int8_file,
                images=images,
                validation_accuracy=progress.best and progress.best.validation_accuracy,
                serving=serving.model_dump(),
            )
            session.add(version)
            model.served_version, job.progress = number, progress.model_dump()
            end_job(session, job, "succeeded", f"Published as version {number} ({serving})")

    def _reserve(self, lease: Lease, source: Path) -> str:
        return self._files.reserve(lease.model_id, source.stat().st_size, within_quota=False)


def _held(session: Session, lease: Lease) -> Job:
    job = session.get(Job, lease.job_id)
    if job is None or job.lease != lease.id:
        raise LeaseLostError
    return job
