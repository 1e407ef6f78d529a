"""Time every token of one level as it arrives, and sum the level up."""

import time
from array import array
from collections import Counter
from collections.abc import Sequence
from operator import sub
from time import perf_counter, thread_time

import anyio

from ..adapters.failures import cause_of
from ..chunks import Chunk, Reasoning, Text, ToolCallDelta
from ..queue import Statistics, Stream
from ..resume.ledger import AttemptRecord
from ..runtime.tasks import Signal
from .figures import Level, Load, Record, Summary, Targets
from .workload import Request

_TOKENS = frozenset({Text, Reasoning, ToolCallDelta})
_HEARTBEAT = 0.02
_BUSY = 0.85
_LATE = 0.005
_WEIGHT = 0.1  # of the latest reply in a moving mean


class Stopwatch:
    """Its moments are those of `perf_counter`."""

    def __init__(self, load: Load, targets: Targets, stall_after: float) -> None:
        self.load = load
        self.records: list[Record] = []
        self.errors: Counter[str] = Counter()
        self.sent = 0
        self.stopped = False
        self.one_ended = Signal()
        self.began = perf_counter()
        self.usual_reply: float | None = None
        """The seconds from first token to last, as a moving mean of the replies that were read closely."""
        self._targets = targets
        self._stall_after = stall_after
        self._batched: set[Stream] = set()
        self._cpu_before = thread_time()
        self._to_epoch = time.time() - self.began
        self._requests: dict[Stream, tuple[int, Request, float, list[float]]] = {}
        self._gaps, self._lags = array("d"), array("d")

    @property
    def elapsed(self) -> float:
        return perf_counter() - self.began

    @property
    def running(self) -> int:
        return len(self._requests)

    @property
    def running_closely(self) -> int:
        return len(self._requests) - len(self._batched)

    def follow(self, stream: Stream, request: Request, due: float, *, batched: bool = False) -> None:
        arrivals: list[float] = []

        def note_arrivals(stream: Stream, chunks: list[Chunk]) -> None:
            """The hot path. All else waits for the stream's end."""
            for chunk in chunks:
                if type(chunk) in _TOKENS:
                    arrivals.append(perf_counter())

        stream.listeners += (note_arrivals,)
        if batched:
            self._batched.add(stream)
        self.sent += 1
        self._requests[stream] = self.sent, request, due, arrivals

    def on_end(self, stream: Stream) -> None:
        ended = perf_counter()
        number, request, started, arrivals = self._requests.pop(stream)
        if self.load.concurrency and stream.timings.started is not None:
            started = ended - (anyio.current_time() - stream.timings.started)
        history = stream.history
        batched = stream in self._batched
        self._batched.discard(stream)
        if arrivals and not batched:  # or they would be the gaps between our reads
            self._gaps.extend(map(sub, arrivals[1:], arrivals))
            lasted = arrivals[-1] - arrivals[0]
            usual = lasted if self.usual_reply is None else self.usual_reply
            self.usual_reply = usual + (lasted - usual) * _WEIGHT
        silence = self._longest_silence([*arrivals, ended], history)
        broken = {each.outcome for each in history if each.first_chunk} - {"done", "stopped", "total timeout"}
        last = history[-1] if history else AttemptRecord(0, 0)
        output_tokens = (
            stream.usage.output_tokens + stream.usage.saved_tokens or stream.state.generated_tokens
        )
        # Reasoning that is not streamed is counted in the output, but came before the first token.
        streamed = output_tokens - (0 if stream.reasoning else stream.usage.reasoning_tokens)
        is_paced = not stream.error and len(arrivals) > 1 and streamed > 1
        record = Record(
            number=number,
            started=started + self._to_epoch,
            time_to_first_token=arrivals[0] - started if arrivals else None,
            time_per_output_token=(arrivals[-1] - arrivals[0]) / (streamed - 1) if is_paced else None,
            latency=ended - started,
            longest_silence=silence,
            input_tokens=last.usage.input_tokens,
            cached_tokens=last.usage.cached_tokens,
            output_tokens=output_tokens,
            input_tokens_wanted=request.input_tokens,
            output_tokens_wanted=request.output_tokens,
            finish_reason=stream.finish_reason,
            attempts=[each.outcome for each in history],
            endpoint=last.endpoint,
            cut=bool(broken - {"idle timeout"}),
            stalled="idle timeout" in broken or (silence or 0) > self._stall_after,
            batched=batched,
            error=str(stream.error) if stream.error else None,
        )
        record.good = self._targets.met_by(record)
        self.records.append(record)
        self.one_ended.notify()
        if stream.error:
            self.errors[cause_of(stream.error)] += 1
            self.stopped |= getattr(stream.error, "fatal", False)

    def _longest_silence(self, moments: list[float], history: Sequence[AttemptRecord]) -> float | None:
        """The wait for a retry, and for a restart to catch up, is not the server's silence."""
        if len(history) < 2:
            return max(map(sub, moments[1:], moments), default=None)
        silences: list[float] = []
        for attempt in history:
            began, ended = attempt.started - self._to_epoch, (attempt.ended or 0) - self._to_epoch
            own = [*(moment for moment in moments[:-1] if began <= moment <= ended), ended]
            silences += map(sub, own[1:], own)
        return max(silences, default=None)

    async def watch_own_lag(self) -> None:
        while True:
            due = perf_counter() + _HEARTBEAT
            await anyio.sleep(_HEARTBEAT)
            self._lags.append(max(perf_counter() - due, 0))

    def level(self, statistics: Statistics) -> Level:
        seconds, records = self.elapsed, self.records
        busy, lags = (thread_time() - self._cpu_before) / seconds, Summary.of(self._lags)
        lag = lags.p90 if lags else 0
        done = [record for record in records if record.error is None]
        good = sum(record.good for record in records)

        def summary(field: str, among: list[Record] = done) -> Summary | None:
            values = (getattr(record, field) for record in among)
            return Summary.of([value for value in values if value is not None])

        return Level(
            load=self.load,
            requests=len(records),
            done=len(done),
            seconds=seconds,
            time_to_first_token=summary("time_to_first_token", records),
            time_per_output_token=summary("time_per_output_token"),
            time_between_tokens=Summary.of(self._gaps),
            latency=summary("latency"),
            input_tokens=summary("input_tokens"),
            cached_tokens=summary("cached_tokens"),
            output_tokens=summary("output_tokens"),
            tokens_per_second=sum(record.output_tokens for record in done) / seconds,
            requests_per_second=len(done) / seconds,
            goodput=good / seconds if self._targets else None,
            good_share=good / len(records) if self._targets else None,
            cut=sum(record.cut for record in records),
            stalled=sum(record.stalled for record in records),
            batched=sum(record.batched for record in records),
            errors=dict(self.errors),
            retries=statistics.retries,
            answered_by=statistics.answered_by,
            first_error=next((record.error for record in records if record.error is not None), None),
            stopped=self.stopped,
            client_cpu=busy,
            client_lag=lag,
            client_is_bottleneck=busy > _BUSY or lag > _LATE,
        )
