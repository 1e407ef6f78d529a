"""Measure one endpoint: calibrate, and then warm up and measure at each load."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from random import Random

from .figures import Level, Load, Measurement, Record, Targets
from .load import Schedule, run_level
from .readers import Readers
from .search import next_rate
from .stopwatch import Stopwatch
from .workload import Workload


@dataclass(frozen=True, kw_only=True)
class Procedure:
    """How to load an endpoint, and how to judge its replies."""

    loads: Sequence[Load]
    requests: int | None = None
    duration: float | None = None
    poisson: bool = False
    warmup: int = 0
    """Requests before each level, at its load, that are not counted."""
    targets: Targets = field(default_factory=Targets)
    search_for_share: float | None = None
    """Search, from the first load, for the highest rate at which this share of the requests is good."""
    stall_after: float = 5.0


class Session:
    """Its attributes can be read while it runs, and hold the finished levels after a cancellation."""

    def __init__(
        self, readers: Readers, workload: Workload, procedure: Procedure, base_url: str | None = None
    ) -> None:
        self.readers, self.llm = readers, readers.close
        self.workload = workload
        self.procedure = procedure
        self.measurement = Measurement(model=self.llm.model, base_url=base_url)
        self.records: list[list[Record]] = []
        """For each finished level."""
        self.activity = "calibrating"
        self.watch: Stopwatch | None = None
        """Of the level or warm-up that is running."""
        self._sent = 0

    async def run(self, on_level: Callable[[Level], None]) -> None:
        """Opens the clients. An error that every request would meet ends the session early."""
        measurement, procedure = self.measurement, self.procedure
        async with self.llm, self.readers.batched or nullcontext():
            measurement.calibration = await self.workload.calibrate(self.llm)
            for load in self._search() if procedure.search_for_share else procedure.loads:
                if procedure.warmup:
                    await self._run("warming up", load, procedure.warmup, None)
                requests = procedure.requests or (None if procedure.duration else load.usual_requests)
                level, records = await self._run("measuring", load, requests, procedure.duration)
                measurement.levels.append(level)
                self.records.append(sorted(records, key=lambda record: record.number))
                if self._is_good(level):
                    measurement.highest_rate = load.rate
                on_level(level)
                if level.stopped:
                    return

    async def _run(
        self, activity: str, load: Load, count: int | None, duration: float | None
    ) -> tuple[Level, list[Record]]:
        label = f"{activity} {len(self.records)}"
        arrivals = Random(f"{self.workload.seed} {label} arrivals") if self.procedure.poisson else None
        requests = self.workload.requests(label, self.measurement.calibration, self._sent)
        self.activity = activity
        self.watch = Stopwatch(load, self.procedure.targets, self.procedure.stall_after)
        level = await run_level(self.readers, Schedule(load, count, duration, arrivals), requests, self.watch)
        self._sent += level.requests
        return level, self.watch.records

    def _search(self) -> Iterator[Load]:
        verdicts: dict[float, bool] = {}
        while rate := next_rate(self.procedure.loads[0].rate or 1, verdicts):
            yield Load(rate=rate)
            verdicts[rate] = self._is_good(self.measurement.levels[-1])

    def _is_good(self, level: Level) -> bool:
        wanted = self.procedure.search_for_share
        return wanted is not None and not level.stopped and (level.good_share or 0) >= wanted
