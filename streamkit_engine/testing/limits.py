"""Limits on requests and tokens per second."""

import math
from datetime import UTC, datetime, timedelta

from .options import Options


class _Budget:
    """A second's worth, refilled evenly or, with `fixed`, all at once each second."""

    def __init__(self, rate: float, *, fixed: bool, now: float) -> None:
        self.rate = rate
        self.left = rate
        self._fixed = fixed
        self._filled_at = now

    def refill(self, now: float) -> None:
        elapsed = now - self._filled_at
        if self._fixed:
            elapsed = math.floor(elapsed)
        self._filled_at += elapsed
        self.left = min(self.rate, self.left + elapsed * self.rate)

    def wait(self, cost: float, now: float) -> float:
        """Seconds until `cost` fits. More than the whole budget fits a full one, and leaves a debt."""
        missing = min(cost, self.rate) - self.left
        if missing <= 0:
            return 0
        seconds = missing / self.rate
        return self._filled_at + math.ceil(seconds) - now if self._fixed else seconds


class Limits:
    def __init__(self, options: Options, now: float) -> None:
        self._style = options.limit_headers
        rates = {"requests": options.request_limit, "tokens": options.token_limit}
        fixed = options.limit_window == "fixed"
        self._budgets = {name: _Budget(rate, fixed=fixed, now=now) for name, rate in rates.items() if rate}

    def admit(self, tokens: int, now: float) -> float:
        """Charge for a request and return 0, or charge nothing and return the seconds to wait."""
        costs = [(budget, tokens if name == "tokens" else 1) for name, budget in self._budgets.items()]
        for budget, _ in costs:
            budget.refill(now)
        wait = max((budget.wait(cost, now) for budget, cost in costs), default=0)
        if not wait:
            for budget, cost in costs:
                budget.left -= cost
        return wait

    def headers(self, now: float) -> dict[str, str]:
        """Providers state their limits per minute, even when they enforce them per second."""
        headers: dict[str, str] = {}
        for name, budget in self._budgets.items() if self._style else ():
            reset = budget.wait(budget.rate, now)
            values = {"limit": str(round(budget.rate * 60)), "remaining": str(max(0, int(budget.left)))}
            if self._style == "openai":
                values["reset"] = f"{math.ceil(reset * 1000)}ms"
                headers |= {f"x-ratelimit-{key}-{name}": value for key, value in values.items()}
            else:
                values["reset"] = f"{datetime.now(UTC) + timedelta(seconds=reset + 1):%Y-%m-%dT%H:%M:%SZ}"
                headers |= {f"anthropic-ratelimit-{name}-{key}": value for key, value in values.items()}
        return headers


def retry_after_headers(seconds: float | None) -> dict[str, str]:
    if seconds is None:
        return {}
    headers = {"retry-after": str(math.ceil(seconds))}
    if seconds % 1:
        headers["retry-after-ms"] = str(math.ceil(seconds * 1000))
    return headers
