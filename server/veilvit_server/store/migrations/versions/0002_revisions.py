"""Revisions of a model's photos, staged files, added classes and the erasure of versions."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_COLUMNS: list[tuple[str, str, Any, Any]] = [
    ("models", "revision", sa.Integer, "0"),
    ("models", "added_classes", sa.JSON, "[]"),
    ("models", "last_version", sa.Integer, "0"),
    ("tokens", "classes", sa.Integer, None),
    ("tokens", "last_used", sa.Double, None),
    ("files", "images", sa.Integer, None),
    ("files", "classes", sa.Integer, None),
    ("files", "source", sa.String, None),
    ("shards", "since", sa.Integer, "0"),
    ("versions", "revision", sa.Integer, "0"),
    ("versions", "classes", sa.Integer, "0"),
    ("versions", "comparison", sa.JSON, None),
    ("versions", "learned_from_removed", sa.Boolean, sa.false()),
    ("versions", "to_erase", sa.Boolean, sa.false()),
    ("jobs", "revision", sa.Integer, None),
]


def upgrade() -> None:
    for table, name, kind, default in _COLUMNS:
        column = sa.Column(name, kind, nullable=default is None, server_default=default)
        op.add_column(table, column)
    # The copies of unfinished rotations. Their owners' next `rotate` sends the files again.
    op.execute("DELETE FROM models WHERE name = 'rotating-' || key_id")
    newest = "SELECT max(number) FROM versions WHERE model_id = models.id"
    op.execute(f"UPDATE models SET last_version = coalesce(({newest}), 0)")
    run = op.get_bind().execute
    for model, network in run(
        sa.text("SELECT id, network FROM models").columns(network=sa.JSON)
    ).all():
        for table in ("tokens", "versions", "files"):
            update = sa.text(f"UPDATE {table} SET classes = :classes WHERE model_id = :model")
            run(update, {"classes": network["classes"], "model": model})
    for file, images in run(sa.text("SELECT file, images FROM shards")).all():
        run(sa.text("UPDATE files SET images = :n WHERE id = :file"), {"n": images, "file": file})
    jobs = sa.text("SELECT id, model_id, request FROM jobs").columns(request=sa.JSON)
    for job, model, request in run(jobs).all():
        shards = sa.text("SELECT count(*) FROM shards WHERE model_id = :model")
        if run(shards, {"model": model}).scalar() == sum(request["shards"].values()):
            run(sa.text("UPDATE jobs SET revision = 0 WHERE id = :job"), {"job": job})
