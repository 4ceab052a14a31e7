"""Make keys, encrypt a model and its photos, and have an untrusted server train on them."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from veilvit_client import Invitation, Prediction
from veilvit_owner.data.listing import DataSource
from veilvit_owner.keystore.home import Home
from veilvit_owner.reporter import Reporter
from veilvit_shared import errors
from veilvit_shared.errors import *  # noqa: F403
from veilvit_shared.protocol.messages import InvitationInfo, JobInfo, ModelInfo, VersionInfo

if TYPE_CHECKING:
    from veilvit_owner.audit.run import Audit
    from veilvit_owner.audit.run import audit as audit_photos
    from veilvit_owner.dry_run import DryRun
    from veilvit_owner.dry_run import dry_run as preview_upload
    from veilvit_owner.key_bundles import export_keys, import_keys
    from veilvit_owner.options import Options
    from veilvit_owner.owner import Owner
    from veilvit_owner.watermark.registration import Registration
    from veilvit_owner.watermark.verification import Verification
    from veilvit_owner.watermark.verification import verify as verify_watermark
    from veilvit_owner.workflow.changes import Changes
    from veilvit_owner.workflow.evaluation import Evaluation
    from veilvit_owner.workflow.export import ExportedModel, load_exported

__all__ = [
    "Audit", "Changes", "DataSource", "DryRun", "Evaluation", "ExportedModel", "Home",
    "Invitation", "InvitationInfo", "JobInfo", "ModelInfo", "Options", "Owner", "Prediction",
    "Registration", "Reporter", "Verification", "VersionInfo", "audit_photos", "export_keys",
    "import_keys", "load_exported", "preview_upload", "verify_watermark",
]  # fmt: skip
__all__ += errors.__all__

# Loaded late: most need torch, and the command must be able to explain a missing extra.
_LATE = {
    "Audit": "audit.run:Audit",
    "Changes": "workflow.changes:Changes",
    "DryRun": "dry_run:DryRun",
    "Evaluation": "workflow.evaluation:Evaluation",
    "ExportedModel": "workflow.export:ExportedModel",
    "Options": "options:Options",
    "Owner": "owner:Owner",
    "Registration": "watermark.registration:Registration",
    "Verification": "watermark.verification:Verification",
    "audit_photos": "audit.run:audit",
    "export_keys": "key_bundles:export_keys",
    "import_keys": "key_bundles:import_keys",
    "load_exported": "workflow.export:load_exported",
    "preview_upload": "dry_run:dry_run",
    "verify_watermark": "watermark.verification:verify",
}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(name)
    return resolve_name(f"{__name__}.{_LATE[name]}")
