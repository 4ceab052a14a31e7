"""Make keys, encrypt a model and its photos, and have an untrusted server train on them."""

from typing import TYPE_CHECKING, Any

from veilvit_owner.options import Options
from veilvit_owner.reporter import Reporter
from veilvit_shared.errors import VeilvitError

if TYPE_CHECKING:
    from veilvit_owner.owner import Owner

__all__ = ["Options", "Owner", "Reporter", "VeilvitError"]


def __getattr__(name: str) -> Any:
    # Loaded late, so that the command can explain a missing `owner` extra.
    if name == "Owner":
        from veilvit_owner.owner import Owner

        return Owner
    raise AttributeError(name)
