"""What a benchmark finds. These structs are its JSON, so a field's name and meaning must stay as they are."""

from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Self

import msgspec

from ..queue import Percentiles
from .workload import Calibration


class Load(msgspec.Struct, frozen=True):
    """How hard an endpoint is pushed: so many streams at once, or so many new requests a second."""

    concurrency: int | None = None
    rate: float | None = None

    def __str__(self) -> str:
        return f"{self.rate:g} requests/s" if self.rate else f"{self.concurrency} at once"

    @property
    def usual_requests(self) -> int:
        return max(round(10 * self.rate) if self.rate else 5 * (self.concurrency or 1), 10)


class Summary(msgspec.Struct, frozen=True):
    """Of some samples."""

    p50: float
    p90: float
    p99: float
    mean: float
    max: float

    @classmethod
    def of(cls, samples: Collection[float]) -> Self | None:
        """None if there are none."""
        found = Percentiles.of(samples)
        return cls(found.p50, found.p90, found.p99, fmean(samples), max(samples)) if found else None


class Record(msgspec.Struct, kw_only=True, gc=False):
    """One request. Its times run from `started`."""

    number: int
    """From 1, in the order of sending."""
    started: float
    """Seconds since the epoch at which it was first sent or, at a rate, was due."""
    time_to_first_token: float | None
    time_per_output_token: float | None
    latency: float
    """Until it was done, or had failed."""
    longest_silence: float | None
    """Within one attempt, after its first token."""
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    input_tokens_wanted: int | None
    output_tokens_wanted: int | None
    finish_reason: str | None
    attempts: list[str]
    """How each ended."""
    endpoint: str | None
    """The address of the last attempt."""
    cut: bool
    stalled: bool
    batched: bool = False
    """Its tokens after the first were read in batches, and so up to two ticks late."""
    error: str | None
    good: bool = False
    """It was done, and within all the targets."""


class Targets(msgspec.Struct, frozen=True):
    """The most seconds that a good request may take."""

    time_to_first_token: float | None = None
    time_per_output_token: float | None = None
    latency: float | None = None

    def __bool__(self) -> bool:
        return any(msgspec.structs.astuple(self))

    def met_by(self, record: Record) -> bool:
        first_token = record.latency if record.time_to_first_token is None else record.time_to_first_token
        times = first_token, record.time_per_output_token or 0, record.latency
        limits = msgspec.structs.astuple(self)
        within = all(not limit or time <= limit for time, limit in zip(times, limits, strict=True))
        return within and record.error is None


class Level(msgspec.Struct, frozen=True, kw_only=True):
    """The figures at one load. Times are in seconds, and run from each `Record.started`."""

    load: Load
    requests: int
    done: int
    seconds: float
    time_to_first_token: Summary | None
    time_per_output_token: Summary | None
    time_between_tokens: Summary | None
    latency: Summary | None
    input_tokens: Summary | None
    """Of the requests that were done, as are the next two."""
    cached_tokens: Summary | None
    output_tokens: Summary | None
    tokens_per_second: float
    """Of output."""
    requests_per_second: float
    goodput: float | None
    """Requests a second that met the targets. None without targets."""
    good_share: float | None
    """Of all requests, the failed ones included."""
    cut: int
    """Requests with a reply that broke off after it had begun, whether or not a retry mended it."""
    stalled: int
    """Requests with a reply that fell silent after it had begun."""
    batched: int = 0
    """Requests that were read in batches, and are left out of `time_between_tokens`."""
    errors: dict[str, int]
    retries: dict[str, int]
    answered_by: dict[str, int]
    first_error: str | None
    stopped: bool
    """An error that every request would meet ended the level early."""
    client_cpu: float
    """The share of a core that this process's event loop used."""
    client_lag: float
    """How late its timers fired, at the 90th percentile."""
    client_is_bottleneck: bool


class Measurement(msgspec.Struct, kw_only=True):
    """All that was found of one endpoint."""

    model: str
    base_url: str | None = None
    """If one was given, with no password or query. A pool's are joined by commas."""
    calibration: Calibration | None = None
    levels: list[Level] = []
    """In the order in which they ran."""
    highest_rate: float | None = None
    """The highest that met the targets, in a search."""

    def __str__(self) -> str:
        return f"{self.model} at {self.base_url}" if self.base_url else self.model


def side_by_side(measurements: Sequence[Measurement]) -> list[tuple[int, Level]]:
    """All levels, each with the index of its measurement, from the lightest load to the heaviest."""
    rows = [(index, level) for index, each in enumerate(measurements) for level in each.levels]
    return sorted(rows, key=lambda row: row[1].load.rate or row[1].load.concurrency or 0)
