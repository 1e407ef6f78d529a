"""Limits that are known: given by the user, or announced in response headers."""

import math
import re
import time
from collections.abc import Mapping
from datetime import datetime

_DURATION = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h|$)")
_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600}
_LONGEST_HOLD = 60.0  # a daily limit is not worth waiting for: let the provider refuse, and say why


class Quota:
    """So much a minute, spread evenly, since providers enforce theirs over much shorter spans."""

    _CATCH_UP = 0.05  # seconds of unused time that may be made up, so late timers cost no throughput

    def __init__(self, per_minute: float) -> None:
        self._per_minute = per_minute
        self.free_at = -math.inf

    def spend(self, amount: float, now: float) -> None:
        """Spending is on credit, so a request above the whole budget passes, and costs one minute."""
        self.free_at = max(self.free_at, now - self._CATCH_UP) + self.seconds(amount)

    def correct(self, expected: float, actual: float) -> None:
        self.free_at += self.seconds(actual) - self.seconds(expected)

    def seconds(self, amount: float) -> float:
        return 60 * min(amount / self._per_minute, 1)


class Announced:
    """What the provider says is left of its `requests` or `tokens`, and until when."""

    def __init__(self, unit: str) -> None:
        self._names = [
            (f"x-ratelimit-remaining-{unit}", f"x-ratelimit-reset-{unit}"),
            (f"anthropic-ratelimit-{unit}-remaining", f"anthropic-ratelimit-{unit}-reset"),
        ]
        self._as_of = -1
        self._ceiling = math.inf
        self._resets_at = -math.inf

    def read(self, headers: Mapping[str, str], spent: int, now: float) -> None:
        """`spent` is our running total as it stood after the request that these headers answer."""
        for remaining_name, reset_name in self._names:
            remaining = headers.get(remaining_name)
            if remaining and remaining.isdecimal() and len(remaining) < 16 and spent > self._as_of:
                self._as_of = spent
                self._ceiling = spent + int(remaining)
                self._resets_at = now + min(_seconds_until(headers.get(reset_name, "")), _LONGEST_HOLD)

    def free_at(self, total: int) -> float:
        """When our running total may reach `total`."""
        return self._resets_at if total > self._ceiling else -math.inf


def _seconds_until(reset: str) -> float:
    """`6m0s` from OpenAI, an RFC 3339 time from Anthropic."""
    if "T" not in reset:
        return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION.findall(reset[:64]))
    try:
        return datetime.fromisoformat(reset).timestamp() - time.time()
    except ValueError:
        return 0
