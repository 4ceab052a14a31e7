"""Owners, models, tokens, shards and jobs."""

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
        sa.Column("base_file", sa.String),
        sa.Column("served_file", sa.String),
        unique=("owner_id", "name"),
    )
    _table(
        "tokens",
        _required("sha256", sa.String),
        _reference("tokens", "owner"),
        sa.Column("model_name", sa.String),
        _reference("tokens", "model", "SET NULL"),
        unique=("sha256",),
    )
    _table(
        "shards",
        _reference("shards", "model", "CASCADE"),
        _required("split", sa.String),
        _required("number", sa.Integer),
        _required("images", sa.Integer),
        _required("file", sa.String),
        unique=("model_id", "split", "number"),
    )
    _table(
        "jobs",
        _reference("jobs", "model", "CASCADE"),
        _required("state", sa.String),
        _required("request", sa.JSON),
        _required("progress", sa.JSON),
        _required("attempt", sa.Integer),
        _required("lease_ends", sa.Double),
        sa.Column("hardware", sa.String),
        sa.Column("error", sa.String),
    )
    op.create_index("ix_jobs_model_id", "jobs", ["model_id"])
    op.create_index("ix_jobs_state", "jobs", ["state"])


def _table(name: str, *columns: sa.Column[Any], unique: tuple[str, ...] = ()) -> None:
    constraints: list[sa.Constraint] = [sa.PrimaryKeyConstraint("id", name=f"pk_{name}")]
    if unique:
        constraints.append(sa.UniqueConstraint(*unique, name=f"uq_{name}_{'_'.join(unique)}"))
    row = (_required("id", sa.String), _required("created", sa.Double))
    op.create_table(name, *row, *columns, *constraints)


def _required(name: str, kind: type[sa.types.TypeEngine[Any]]) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def _reference(table: str, target: str, on_delete: str | None = None) -> sa.Column[Any]:
    key = sa.ForeignKey(f"{target}s.id", name=f"fk_{table}_{target}_id", ondelete=on_delete)
    return sa.Column(f"{target}_id", sa.String, key, nullable=on_delete == "SET NULL")
