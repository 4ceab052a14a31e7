"""One exception tree. Every error names its cause, and its hint names the next step."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

__all__ = [
    "BadReplyError", "BusyError", "ConflictError", "DiskFullError", "ForbiddenError", "InputError",
    "KeyMismatchError", "MissingFileError", "NotFoundError", "PhotoError", "QuotaError",
    "RateError", "RefusedError", "RevisionError", "TokenError", "TooLargeError", "TrainingError",
    "UnreachableError", "VeilvitError",
]  # fmt: skip


class VeilvitError(Exception):
    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message} {self.hint}".strip()


class InputError(VeilvitError):
    """An option, file or folder can't be used as given."""


class PhotoError(InputError):
    """One photo can't be read."""


class TrainingError(VeilvitError):
    """A training job failed or was cancelled."""


class UnreachableError(VeilvitError):
    """The server did not answer."""


class BadReplyError(VeilvitError):
    """The server's answer is too large, malformed or impossible."""


class RefusedError(VeilvitError):
    """The server refuses a request. It raises these, and owner and client raise them again."""

    status, code = 400, "bad_request"


class TokenError(RefusedError):
    status, code = 401, "bad_token"


class ForbiddenError(RefusedError):
    status, code = 403, "forbidden"


class NotFoundError(RefusedError):
    status, code = 404, "not_found"


class ConflictError(RefusedError):
    status, code = 409, "conflict"


class RevisionError(ConflictError):
    """A model's photos have changed since the write was prepared."""

    code = "stale_revision"


class KeyMismatchError(RefusedError):
    status, code = 409, "key_mismatch"


class TooLargeError(RefusedError):
    status, code = 413, "too_large"


class QuotaError(RefusedError):
    status, code = 413, "over_quota"


class RateError(RefusedError):
    status, code = 429, "too_many_requests"


class MissingFileError(RefusedError):
    """The server's database names a file that its storage lacks."""

    status, code = 500, "missing_file"


class BusyError(RefusedError):
    status, code = 503, "busy"


class DiskFullError(RefusedError):
    status, code = 507, "disk_full"


STATUS_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_KINDS: list[type[RefusedError]] = [*RefusedError.__subclasses__(), RevisionError]
REFUSALS = {refusal.code: refusal for refusal in _KINDS}


def first_problem(error: "ValidationError") -> str:
    """Describe a failed validation without quoting the input, which may be a secret."""
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"]))
    message = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message
