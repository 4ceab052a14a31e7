"""The job queue, as trainers see it. A trainer holds a job only while it renews its lease."""

import time
from dataclasses import dataclass
from typing import Any

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from veilvit_server.database import Database
from veilvit_server.tables import Job, Model, Shard
from veilvit_shared.messages import JobRequest, NetworkSpec, Split

MAX_ATTEMPTS = 3


class LeaseLostError(Exception):
    """The job was cancelled, deleted or given to another trainer."""


@dataclass(frozen=True)
class Lease:
    job_id: str
    attempt: int
    model_id: str
    network: NetworkSpec
    request: JobRequest
    base_file: str
    shard_files: dict[Split, list[str]]


class JobQueue:
    def __init__(self, database: Database, lease_seconds: float) -> None:
        self._database, self.lease_seconds = database, lease_seconds

    def claim(self, hardware: str) -> Lease | None:
        """Take the oldest job that is waiting, or whose trainer has gone silent."""
        abandoned = (Job.state == "running") & (Job.lease_ends < time.time())
        oldest = select(Job).where(or_(Job.state == "queued", abandoned)).order_by(Job.created)
        with self._database.writing() as session:
            job = session.scalar(oldest)
            if job is None:
                return None
            if job.attempt >= MAX_ATTEMPTS:
                job.state = "failed"
                job.error = f"Its trainer died {MAX_ATTEMPTS} times; it may be short of memory."
                return None
            job.state, job.hardware, job.progress = "running", hardware, {}
            job.attempt += 1
            job.lease_ends = time.time() + self.lease_seconds
            model = session.get_one(Model, job.model_id)
            request = JobRequest(**job.request)
            files = select(Shard.file).filter_by(model_id=model.id).order_by(Shard.number)
            shard_files = {
                split: list(session.scalars(files.filter_by(split=split).limit(count)))
                for split, count in request.shards.items()
            }
            assert model.base_file  # a job can't be queued without it
            network = NetworkSpec(**model.network)
            return Lease(
                job.id, job.attempt, model.id, network, request, model.base_file, shard_files
            )

    def renew(self, lease: Lease, progress: dict[str, Any]) -> None:
        with self._database.writing() as session:
            job = _held(session, lease)
            job.progress, job.lease_ends = progress, time.time() + self.lease_seconds

    def give_back(self, lease: Lease) -> None:
        """Requeue a job whose trainer was asked to stop. That does not count as an attempt."""
        with self._database.writing() as session:
            job = _held(session, lease)
            job.state, job.progress, job.attempt = "queued", {}, job.attempt - 1

    def fail(self, lease: Lease, cause: str) -> None:
        with self._database.writing() as session:
            job = _held(session, lease)
            job.state, job.error = "failed", cause[:2000]

    def publish(self, lease: Lease, file: str, progress: dict[str, Any]) -> str | None:
        """Serve `file` and finish the job, in one step. Returns the file served until now."""
        with self._database.writing() as session:
            job = _held(session, lease)
            job.state, job.progress = "succeeded", progress
            model = session.get_one(Model, lease.model_id)
            replaced, model.served_file = model.served_file, file
            return replaced


def _held(session: Session, lease: Lease) -> Job:
    job = session.get(Job, lease.job_id)
    if job is None or (job.state, job.attempt) != ("running", lease.attempt):
        raise LeaseLostError
    return job
