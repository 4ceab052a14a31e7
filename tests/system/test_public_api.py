"""What `veilvit_owner` and `veilvit_client` export, and that it is documented."""

import inspect
import re
import typing

import pytest

import veilvit_client
import veilvit_owner
from veilvit_shared import errors

ERRORS = """
    BadReplyError BusyError ConflictError DiskFullError ForbiddenError InputError KeyMismatchError
    MissingFileError NotFoundError PhotoError QuotaError RateError RefusedError RevisionError
    TokenError TooLargeError TrainingError UnreachableError VeilvitError
"""
NAMES = {
    veilvit_client: "AsyncClient Client Invitation Photo Prediction Score",
    veilvit_owner: """
        Audit Changes DataSource DryRun Evaluation ExportedModel Home Invitation InvitationInfo
        JobInfo ModelInfo Options Owner Prediction Registration Reporter Verification VersionInfo
        audit_photos export_keys import_keys load_exported preview_upload verify_watermark
    """,
}


def public_functions():
    """Each with the docstring of its class, which holds what all the methods share."""
    for name in veilvit_owner.__all__:
        if inspect.isfunction(found := getattr(veilvit_owner, name)):
            yield found, ""
    for kind in (veilvit_owner.Owner, veilvit_owner.ExportedModel, veilvit_client.Client):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if not name.startswith("_"):
                yield method, kind.__doc__


@pytest.mark.parametrize("package", NAMES)
def test_the_exported_names(package):
    assert sorted(package.__all__) == sorted((NAMES[package] + ERRORS).split())
    assert all(getattr(package, name) for name in package.__all__)
    with pytest.raises(AttributeError):
        package.absent  # noqa: B018


def test_every_error_and_every_result_type_is_exported():
    assert {name for name in vars(errors) if name.endswith("Error")} == set(ERRORS.split())
    exported = {name: getattr(package, name) for package in NAMES for name in package.__all__}
    for function, _ in public_functions():
        result = typing.get_type_hints(function, localns=exported)["return"]
        for kind in (result, *typing.get_args(result)):
            if getattr(kind, "__module__", "").startswith("veilvit"):
                assert kind in exported.values(), function


def test_public_functions_document_their_arguments_and_errors():
    for function, shared in public_functions():
        assert function.__doc__, function
        text = function.__doc__ + shared
        arguments = set(inspect.signature(function).parameters) - {"self"}
        assert arguments <= set(re.findall(r"`(\w+)`", text)), function
        assert re.search(r"\w+Error", text), function
