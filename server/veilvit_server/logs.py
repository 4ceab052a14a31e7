"""Logs: JSON lines for a machine, and text for a terminal."""

import json
import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime

from veilvit_server.settings import Settings

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
_EXTRAS = ("job", "method", "route", "status", "milliseconds")


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "message": record.getMessage(),
            **{name: getattr(record, name, None) for name in _EXTRAS},
            "request_id": request_id.get(),
            "traceback": self.formatException(record.exc_info) if record.exc_info else None,
        }
        known = {name: value for name, value in entry.items() if value is not None}
        return json.dumps(known) if self._as_json else " ".join(map(str, known.values()))


def set_up_logs(settings: Settings) -> None:
    as_json = settings.log_format == "json" or (
        settings.log_format == "auto" and not sys.stderr.isatty()
    )
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("veilvit").setLevel(logging.INFO)
