"""A limit on each caller's requests, as a token bucket."""

import time
from collections import OrderedDict

from veilvit_shared.errors import RateError

_BURST_SECONDS = 2


class RateLimit:
    def __init__(self, per_second: float) -> None:
        self._rate, self._burst = per_second, max(_BURST_SECONDS * per_second, 1)
        self._allowances: OrderedDict[str, tuple[float, float]] = OrderedDict()  # left, and when

    def __len__(self) -> int:
        """How many callers it remembers."""
        return len(self._allowances)

    def admit(self, caller: str) -> None:
        now, allowances = time.monotonic(), self._allowances
        # An allowance that has filled up again is as good as none.
        while allowances and next(iter(allowances.values()))[1] < now - self._burst / self._rate:
            allowances.popitem(last=False)
        left, then = allowances.get(caller, (self._burst, now))
        left = min(left + self._rate * (now - then), self._burst)
        if left < 1:
            raise RateError(
                f"This token is limited to {self._rate:g} requests a second.", "Slow down."
            )
        allowances[caller] = left - 1, now
        allowances.move_to_end(caller)
