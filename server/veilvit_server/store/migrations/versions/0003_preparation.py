"""A version answers at once, and its faster form is prepared afterwards."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("versions", sa.Column("prepare_after", sa.Double))
