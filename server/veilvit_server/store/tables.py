"""The database's tables. A change here needs a migration."""

import time
import uuid
from typing import Any, ClassVar

from sqlalchemy import JSON, BigInteger, Double, ForeignKey, MetaData, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


def new_id() -> str:
    return uuid.uuid4().hex


class Base(DeclarativeBase):
    type_annotation_map: ClassVar = {float: Double}  # SQLAlchemy 2.0 would take Float
    # SQLite can only alter constraints that have names.
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_name)s",
        }
    )


class Row(Base):
    __abstract__ = True
    id: Mapped[str] = mapped_column(primary_key=True, default=new_id)
    created: Mapped[float] = mapped_column(default=time.time)


class Owner(Row):
    __tablename__ = "owners"
    name: Mapped[str] = mapped_column(unique=True)


class Model(Row):
    __tablename__ = "models"
    __table_args__ = (UniqueConstraint("owner_id", "name"),)
    owner_id: Mapped[str] = mapped_column(ForeignKey("owners.id", ondelete="CASCADE"))
    name: Mapped[str]
    key_id: Mapped[str]
    revision: Mapped[int] = mapped_column(default=0)
    network: Mapped[dict[str, Any]] = mapped_column(JSON)
    # A random id for each, so that two owners' homes can't mean two classes by one number.
    added_classes: Mapped[list[str]] = mapped_column(JSON, default=list)
    touched: Mapped[float] = mapped_column(default=time.time)
    base_file: Mapped[str | None]
    served_version: Mapped[int | None]
    last_version: Mapped[int] = mapped_column(default=0)  # so that no number is used twice


class Token(Row):
    """An invitation's token outlives its model, so that it can be refused as stale."""

    __tablename__ = "tokens"
    sha256: Mapped[str] = mapped_column(unique=True)
    kind: Mapped[str]  # "owner", "query" or "metrics"
    owner_id: Mapped[str] = mapped_column(ForeignKey("owners.id", ondelete="CASCADE"))
    model_name: Mapped[str | None]
    model_id: Mapped[str | None] = mapped_column(ForeignKey("models.id", ondelete="SET NULL"))
    expires: Mapped[float | None]
    classes: Mapped[int | None]  # how many its invitation has names for
    last_used: Mapped[float | None]


class File(Row):
    """A stored file, named by its id. Its row comes before it and goes after it.

    So a process that is killed never leaves a file that nobody knows of. An upload is staged
    from when it has `images` until its model holds it, which ends `remove_after`.
    """

    __tablename__ = "files"
    model_id: Mapped[str | None] = mapped_column(
        ForeignKey("models.id", ondelete="SET NULL"), index=True
    )
    size: Mapped[int] = mapped_column(BigInteger)
    sha256: Mapped[str | None]
    images: Mapped[int | None]  # 0 for weights
    classes: Mapped[int | None]  # the least that a shard's labels need, or those of weights
    source: Mapped[str | None]  # the checksum of the shard that this one is an edit of
    remove_after: Mapped[float | None]


class Shard(Row):
    __tablename__ = "shards"
    __table_args__ = (UniqueConstraint("model_id", "split", "number"),)
    model_id: Mapped[str] = mapped_column(ForeignKey("models.id", ondelete="CASCADE"))
    split: Mapped[str]
    number: Mapped[int]
    images: Mapped[int]
    file: Mapped[str]
    since: Mapped[int] = mapped_column(default=0)  # the revision at which its photos came


class Version(Row):
    __tablename__ = "versions"
    __table_args__ = (UniqueConstraint("model_id", "number"),)
    model_id: Mapped[str] = mapped_column(ForeignKey("models.id", ondelete="CASCADE"))
    number: Mapped[int]
    file: Mapped[str]
    int8_file: Mapped[str | None]  # of the transformer layers alone, so no key touches it
    familiarity_file: Mapped[str | None]  # of its features, which no key changes either
    images: Mapped[int] = mapped_column(BigInteger, default=0)
    progress: Mapped[dict[str, Any]] = mapped_column(JSON, default=dict)
    validation_accuracy: Mapped[float | None]
    serving: Mapped[dict[str, Any]] = mapped_column(JSON, default=dict)
    revision: Mapped[int] = mapped_column(default=0)
    classes: Mapped[int]
    comparison: Mapped[dict[str, Any] | None] = mapped_column(JSON)
    learned_from_removed: Mapped[bool] = mapped_column(default=False)
    to_erase: Mapped[bool] = mapped_column(default=False)
    prepare_after: Mapped[float | None]  # when a trainer may next try a faster precision for it

    @property
    def preparing(self) -> bool:
        return self.prepare_after is not None


class Job(Row):
    __tablename__ = "jobs"
    model_id: Mapped[str] = mapped_column(ForeignKey("models.id", ondelete="CASCADE"), index=True)
    state: Mapped[str] = mapped_column(default="queued", index=True)
    request: Mapped[dict[str, Any]] = mapped_column(JSON)
    revision: Mapped[int | None]
    progress: Mapped[dict[str, Any]] = mapped_column(JSON, default=dict)
    events: Mapped[list[dict[str, Any]]] = mapped_column(JSON, default=list)
    lease: Mapped[str | None]  # new for each trainer that takes the job
    lease_ends: Mapped[float] = mapped_column(default=0)
    deaths: Mapped[int] = mapped_column(default=0)  # of trainers, since the last checkpoint
    checkpoint_file: Mapped[str | None]
    hardware: Mapped[str | None]
    error: Mapped[str | None]
