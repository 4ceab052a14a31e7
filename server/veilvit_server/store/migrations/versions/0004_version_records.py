"""Each version keeps its training curves, and what is familiar to it."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_ITS_JOB = """
    FROM jobs JOIN models ON models.id = jobs.model_id
    WHERE jobs.state = 'succeeded' AND models.id = versions.model_id
    AND models.last_version = versions.number
"""


def upgrade() -> None:
    op.add_column("versions", sa.Column("familiarity_file", sa.String))
    op.add_column("versions", sa.Column("progress", sa.JSON, nullable=False, server_default="{}"))
    op.execute(
        f"UPDATE versions SET progress = (SELECT jobs.progress {_ITS_JOB}) "
        f"WHERE EXISTS (SELECT 1 {_ITS_JOB})"
    )
