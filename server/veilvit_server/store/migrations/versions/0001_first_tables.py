"""Owners, models, tokens, files, shards, versions and jobs."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    _table("owners", _required("name", sa.String), unique=("name",))
    _table(
        "models",
        _reference("models", "owner"),
        _required("name", sa.String),
        _required("key_id", sa.String),
        _required("network", sa.JSON),
        _required("touched", sa.Double),
        sa.Column("base_file", sa.String),
        sa.Column("served_version", sa.Integer),
        unique=("owner_id", "name"),
    )
    _table(
        "tokens",
        _required("sha256", sa.String),
        _required("kind", sa.String),
        _reference("tokens", "owner"),
        sa.Column("model_name", sa.String),
        _reference("tokens", "model", "SET NULL"),
        sa.Column("expires", sa.Double),
        unique=("sha256",),
    )
    _table(
        "files",
        _reference("files", "model", "SET NULL"),
        _required("size", sa.BigInteger),
        sa.Column("sha256", sa.String),
        sa.Column("remove_after", sa.Double),
    )
    _table(
        "shards",
        _reference("shards", "model"),
        _required("split", sa.String),
        _required("number", sa.Integer),
        _required("images", sa.Integer),
        _required("file", sa.String),
        unique=("model_id", "split", "number"),
    )
    _table(
        "versions",
        _reference("versions", "model"),
        _required("number", sa.Integer),
        _required("file", sa.String),
        sa.Column("int8_file", sa.String),
        _required("images", sa.BigInteger),
        sa.Column("validation_accuracy", sa.Double),
        _required("serving", sa.JSON),
        unique=("model_id", "number"),
    )
    _table(
        "jobs",
        _reference("jobs", "model"),
        _required("state", sa.String),
        _required("request", sa.JSON),
        _required("progress", sa.JSON),
        _required("events", sa.JSON),
        sa.Column("lease", sa.String),
        _required("lease_ends", sa.Double),
        _required("deaths", sa.Integer),
        sa.Column("checkpoint_file", sa.String),
        sa.Column("hardware", sa.String),
        sa.Column("error", sa.String),
    )
    for table, column in (("files", "model_id"), ("jobs", "model_id"), ("jobs", "state")):
        op.create_index(f"ix_{table}_{column}", table, [column])


def _table(name: str, *columns: sa.Column[Any], unique: tuple[str, ...] = ()) -> None:
    constraints: list[sa.Constraint] = [sa.PrimaryKeyConstraint("id", name=f"pk_{name}")]
    if unique:
        constraints.append(sa.UniqueConstraint(*unique, name=f"uq_{name}_{'_'.join(unique)}"))
    row = (_required("id", sa.String), _required("created", sa.Double))
    op.create_table(name, *row, *columns, *constraints)


def _required(name: str, kind: type[sa.types.TypeEngine[Any]]) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def _reference(table: str, target: str, on_delete: str = "CASCADE") -> sa.Column[Any]:
    key = sa.ForeignKey(f"{target}s.id", name=f"fk_{table}_{target}_id", ondelete=on_delete)
    return sa.Column(f"{target}_id", sa.String, key, nullable=on_delete == "SET NULL")
