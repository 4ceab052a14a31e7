"""How long-running work tells its caller what is going on."""

import logging

_WARNINGS_OF_A_KIND = 20
_log = logging.getLogger("veilvit.owner")


class Reporter:
    """Logs notes and warnings, and ignores progress. Subclass it to show them your own way."""

    def note(self, text: str) -> None:
        _log.info(text)

    def warn(self, text: str) -> None:
        _log.warning(text)

    def warn_of_each(self, texts: list[str]) -> None:
        for text in texts[:_WARNINGS_OF_A_KIND]:
            self.warn(text)
        if len(texts) > _WARNINGS_OF_A_KIND:
            self.warn(f"And {len(texts) - _WARNINGS_OF_A_KIND} more like those.")

    def progress(self, task: str, fraction: float, seconds_left: float | None = None) -> None:
        pass
