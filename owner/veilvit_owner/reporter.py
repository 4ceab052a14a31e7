"""How long-running work tells its caller what is going on."""

import logging
from collections.abc import Iterable

from veilvit_shared.terminal import abridged

_log = logging.getLogger("veilvit.owner")


class Reporter:
    """Logs notes and warnings, and ignores progress. Subclass it to show them your own way."""

    def note(self, text: str) -> None:
        """Receives `text` on how the work goes."""
        _log.info(text)

    def warn(self, text: str) -> None:
        """Receives `text` on a problem that does not stop the work."""
        _log.warning(text)

    def warn_of_each(self, texts: Iterable[str]) -> None:
        """`texts` of one kind. Three are passed on to `warn`, with a count of the rest."""
        for text in abridged(list(texts)):
            self.warn(text)

    def progress(self, task: str, fraction: float, seconds_left: float | None = None) -> None:
        """Receives the `fraction` of a `task` that is done, and `seconds_left` if known."""
