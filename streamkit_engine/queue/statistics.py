"""What a queue has done so far."""

from collections import Counter, deque
from collections.abc import Collection, Iterable
from typing import Any, Self

import msgspec

from ..adapters.failures import cause_of
from ..chunks import Usage
from ..resume.ledger import AttemptRecord
from ..state import Status
from .stream import Stream

_SAMPLES = 4096


class Percentiles(msgspec.Struct, frozen=True):
    """The median, the 90th and the 99th percentile of some samples."""

    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, samples: Iterable[float]) -> Self | None:
        """Of these samples; None if there are none."""
        if not (ordered := sorted(samples)):
            return None
        return cls(*(ordered[(len(ordered) * percent - 1) // 100] for percent in (50, 90, 99)))


class Statistics(msgspec.Struct, frozen=True):
    """What a queue has done so far.

    Percentiles cover the latest few thousand samples, and are None until there is one.
    """

    pending: int
    streaming: int
    retrying: int
    done: int
    error: int
    aborted: int
    retries: dict[str, int]
    """By cause."""
    usage: Usage
    """Of the streams that have finished."""
    time_to_first_token: Percentiles | None
    """Seconds from a stream's first request."""
    tokens_per_second: Percentiles | None
    """Of single streams, from their first token on."""
    tick_lag: Percentiles | None
    """Seconds by which `on_flush` or the journal's write came late."""
    answered_by: dict[str, int] = {}
    """Whole replies, by address. A member of a pool has its place in the list too, as in `#2 http://...`."""


class Tally:
    def __init__(self) -> None:
        self.statuses = dict.fromkeys(Status, 0)
        self._retries: Counter[str] = Counter()
        self._answers: Counter[tuple[int | None, str]] = Counter()
        self._spent = [Usage()]
        self._first_tokens: deque[float] = deque(maxlen=_SAMPLES)
        self._speeds: deque[float] = deque(maxlen=_SAMPLES)

    def retried(self, error: BaseException) -> None:
        self._retries[cause_of(error)] += 1

    def attempted(self, attempt: AttemptRecord) -> None:
        if attempt.endpoint and attempt.outcome == "done":
            self._answers[attempt.member, attempt.endpoint] += 1

    def first_token(self, seconds: float) -> None:
        self._first_tokens.append(seconds)

    def finished(self, stream: Stream, spent: Usage) -> None:
        self._spent.append(spent)
        if len(self._spent) > _SAMPLES // 16:
            self._add_up()
        first, last = stream.timings.first_chunk, stream.timings.finished
        if stream.status is Status.DONE and first is not None and last is not None and last > first:
            self._speeds.append((spent.output_tokens or stream.state.generated_tokens) / (last - first))

    def _add_up(self) -> Usage:
        """A column at a time, which is many times quicker than one stream at a time."""
        *counts, raws = zip(*map(msgspec.structs.astuple, self._spent), strict=True)
        totals: list[Any] = [*map(sum, counts), next(filter(None, reversed(raws)), None)]
        self._spent = [Usage(*totals)]
        return self._spent[0]

    def snapshot(self, lags: Collection[float]) -> Statistics:
        return Statistics(
            **{status.value: count for status, count in self.statuses.items()},
            retries=dict(self._retries),
            usage=self._add_up(),
            time_to_first_token=Percentiles.of(self._first_tokens),
            tokens_per_second=Percentiles.of(self._speeds),
            tick_lag=Percentiles.of(lags),
            answered_by={f"#{n} {at}" if n else at: count for (n, at), count in self._answers.items()},
        )
