"""Whether to try again, and when.

We use tenacity's `stop`, `wait` and `retry` objects but not its loop, which shares state between
tasks, can swallow cancellation and ignores virtual clocks.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from tenacity import RetryCallState, retry_if_exception, stop_after_attempt

from ..adapters.failures import classify
from ..errors import ConfigError

_DEFAULT_STOP = stop_after_attempt(6)
_OVERALL_ATTEMPTS = 50
_FIRST_WAIT = 0.5
_LONGEST_WAIT = 30.0


def _is_transient(error: BaseException) -> bool:
    known = classify(error)
    return known is not None and known.retryable


def _backoff(state: RetryCallState) -> float:
    return min(_FIRST_WAIT * 2.0 ** min(state.attempt_number - 1, 16), _LONGEST_WAIT) * random.uniform(0.5, 1)


_IF_TRANSIENT = retry_if_exception(_is_transient)


@dataclass(frozen=True, slots=True, kw_only=True)
class Retry:
    """When a stream tries again, and how often. It holds no state, so one serves any number of streams.

    `stop`, `wait` and `retry` take tenacity's objects, as in `Retry(stop=stop_after_attempt(3))`. A failure
    that is the endpoint's fault, as in an outage, uses up no attempt.
    """

    stop: Callable[[RetryCallState], bool] | None = None
    """Default: 6 attempts, counted afresh whenever a continued attempt gained text, and 50 in all."""
    wait: Callable[[RetryCallState], float] = _backoff
    """Default: 0.5 s, doubling up to 30 s, less up to half as jitter."""
    retry: Callable[[RetryCallState], bool] = _IF_TRANSIENT
    """Default: broken connections, cut replies, timeouts, 408, 409, 429 and 5xx."""
    max_retry_after: float = 60
    """The server's Retry-After replaces `wait`, up to this many seconds."""

    def __post_init__(self) -> None:
        if not (isinstance(self.max_retry_after, int | float) and self.max_retry_after >= 0):
            raise ConfigError(f"max_retry_after must be 0 or more seconds; got {self.max_retry_after!r}")
        for name, given, example in (
            ("stop", _DEFAULT_STOP if self.stop is None else self.stop, "stop_after_attempt(5)"),
            ("wait", self.wait, "wait_fixed(1)"),
            ("retry", self.retry, "retry_if_exception_type(OSError)"),
        ):
            if isinstance(given, type) or not callable(given):
                raise ConfigError(
                    f"{name}= takes one of tenacity's objects, such as {example}; got {given!r}"
                )


NO_RETRY = Retry(retry=lambda state: False)


class RetryCount:
    """One stream's progress through a policy."""

    def __init__(self, policy: Retry, started_at: float) -> None:
        self._policy = policy
        self.failures = 0
        self._state = RetryCallState(cast(Any, None), None, (), {})
        self._state.start_time = started_at

    def allows(self, error: BaseException, now: float) -> bool:
        """Whether the policy retries such an error at all."""
        self._state.set_exception((type(error), error, error.__traceback__))
        self._state.outcome_timestamp = now
        return self._policy.retry(self._state)

    def forgive(self) -> None:
        """The last failure that was counted has turned out not to be the request's fault."""
        self.failures -= 1
        self._state.attempt_number = max(self._state.attempt_number - 1, 1)

    def delay(self, error: BaseException, *, gained: bool, excused: bool) -> float | None:
        """Count a failure that `allows` has passed. Returns the seconds to wait, or None to give up.

        `gained`: the attempt continued the text and added to it. `excused`: it met a limit that all
        streams share, which paces the next attempt and uses up none.
        """
        policy, state = self._policy, self._state
        known = classify(error)
        asked = known.retry_after if known else None
        if asked is not None:
            asked = min(asked * random.uniform(1, 1.05), policy.max_retry_after)
        if excused:
            return asked or 0.0
        self.failures += 1
        if gained and policy.stop is None:
            state.attempt_number = 1
        state.upcoming_sleep = policy.wait(state) if asked is None else asked
        stops = (policy.stop or _DEFAULT_STOP)(state)
        state.attempt_number += 1
        if stops or (policy.stop is None and self.failures >= _OVERALL_ATTEMPTS):
            return None
        state.idle_for += state.upcoming_sleep
        return state.upcoming_sleep
