"""What a `LocalService` and a `Worker` have in common: a queue of stored jobs, and a report on it."""

import math
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from ..errors import ConfigError
from ..messages import ToolStatus
from ..policies import Limits
from ..queue import Stream, StreamQueue
from ..resume.ledger import record_key
from ..resume.source import Sink, Source
from ..state import Status, StreamState
from .service import Job, WorkerInfo
from .sources import JobSources

GRACE = 25.0  # seconds; Kubernetes and ECS kill a process 30 s after SIGTERM


class Runner:
    def __init__(self, name: str, sources: JobSources, queue: StreamQueue, grace: float) -> None:
        if not 0 <= grace < math.inf:
            raise ConfigError(f"grace is in seconds, 0 or more; got {grace}")
        self.sources = sources
        client = getattr(sources.llm, "llm", sources.llm)
        self.limits: Limits | None = getattr(client, "limits", None)
        self.model: str | None = getattr(client, "model", None)
        self.stopping = False
        self._name, self._queue, self._grace = name, queue, grace
        self._concurrency = queue.concurrency
        self._began = time.monotonic()
        self._halt: str | None = None
        # Each stream's growth is added as it is seen. A sum of sizes would fall with every rewind and every
        # estimate that was too high, and would count again what another worker had received.
        self._tokens = 0
        self._counted: dict[Sink, int] = {}
        self._earlier_attempts: dict[str, int] = {}

    def stored(self, request: Any, built: Source | None = None) -> Source:
        """The source of a stored job. It is built when it runs, so a bad job fails as any stream does."""
        return _StoredJob(self, request, built)

    async def run(self, request: Any, built: Source | None, sink: Sink) -> None:
        source = built or self.sources.source(read_job(request), begun=sink.attempts > 0)
        self._counted[sink] = sink.state.generated_tokens
        self._earlier_attempts[sink.id] = sink.attempts
        try:
            await source.run(sink)
        finally:
            self._count(sink)
            del self._counted[sink]
            self._earlier_attempts.pop(sink.id, None)

    def _count(self, sink: Sink) -> None:
        tokens = sink.state.generated_tokens
        self._tokens += max(tokens - self._counted[sink], 0)
        self._counted[sink] = tokens

    async def drain(self) -> None:
        self.stopping = True
        await self._queue.drain(self._grace)

    @property
    def trouble(self) -> str | None:
        limits = self.limits
        if limits is None or not limits.troubled:
            return None
        return limits.trouble or ("requests are held to a rate limit" if any(self.unsent()) else None)

    @property
    def is_down(self) -> bool:
        return self.limits is not None and self.limits.down

    def halt(self) -> str | None:
        """Why the endpoint is hopeless, from when that is found until it works again."""
        if self.limits is None or not self.is_down:
            self._halt = None
        elif error := self.limits.halt():
            self._halt = f"{type(error).__name__}: {error}"
        return self._halt

    def unsent(self) -> Iterator[Stream]:
        """The streams that wait to make a request: their first, a retry, or an agent's next step."""
        for stream in self._queue.streams:
            has_none_open = (
                stream.attempts == self._earlier_attempts.get(stream.id)
                or record_key(stream.attempts).name in stream.memo
            )
            is_idle = stream.status is not Status.STREAMING or (has_none_open and not runs_tool(stream.state))
            if is_idle and not stream.waiting:
                yield stream

    def report(self, halted: str | None, setup: str | None = None) -> WorkerInfo:
        for sink in self._counted:
            self._count(sink)
        streams = self._queue.streams
        return WorkerInfo(
            self._name,
            running=sum(not stream.waiting for stream in streams),
            concurrency=self._concurrency,
            retries=self._queue.statistics().retries,
            output_tokens=self._tokens,
            halted=halted,
            setup=setup,
            model=self.model,
            trouble=self.trouble,
            uptime=round(time.monotonic() - self._began, 1),
            stopping=self.stopping,
            awaiting_approval=[stream.id for stream in streams if stream.approvals],
            fixed=list(self.sources.rules.fixed),
            max_tokens=self.sources.rules.max_tokens,
        )


def runs_tool(state: StreamState) -> bool:
    return any(call.status is ToolStatus.EXECUTING for call in state.tool_calls)


def read_job(request: Any) -> Job:
    try:
        return msgspec.convert(request, Job)
    except msgspec.ValidationError as error:
        raise ConfigError(f"the stored request is not a job that this version can read: {error}") from None


class _StoredJob(Source):
    def __init__(self, runner: Runner, request: Any, built: Source | None) -> None:
        self._runner, self._request, self._built = runner, request, built

    async def run(self, sink: Sink) -> None:
        await self._runner.run(self._request, self._built, sink)
