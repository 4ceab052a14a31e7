"""How long-running work tells its caller what is going on."""

import logging

_log = logging.getLogger("veilvit.owner")


class Reporter:
    """Logs notes and warnings, and ignores progress. Subclass it to show them your own way."""

    def note(self, text: str) -> None:
        _log.info(text)

    def warn(self, text: str) -> None:
        _log.warning(text)

    def progress(self, task: str, fraction: float, seconds_left: float | None = None) -> None:
        pass
