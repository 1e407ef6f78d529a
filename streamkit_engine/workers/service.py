"""Streams that are submitted by id and run elsewhere or later: what the HTTP app and `run` talk to."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, Protocol

import msgspec

from ..errors import ConfigError, StreamkitError
from ..journal.store import Store
from ..queue.journal import Entry


class Job(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What is asked. Keys and endpoints are the settings of whoever runs it, and never part of this."""

    messages: list[dict[str, Any]] = []
    """The conversation, as `Client.source` takes it."""
    params: dict[str, Any] = {}
    """Request parameters, such as `temperature`."""
    source: str | None = None
    """The name of a registered source factory, to use instead of the model."""
    tool_data: Any = None
    """JSON data that tools see as `ToolContext.data`. It is stored, and never sent to the model."""


class IdConflict(ConfigError):
    """The id is already in use for another request."""

    def __init__(self, id: str) -> None:
        super().__init__(f"the id {id!r} is already in use for another request")


class BacklogFull(StreamkitError):
    """As many streams as `max_pending` allows are waiting to run, so the job was not accepted."""

    def __init__(self, max_pending: int) -> None:
        super().__init__(f"the backlog is at its limit of {max_pending:,} streams; try again later")


class WorkerInfo(msgspec.Struct, frozen=True):
    """What a worker says of itself. A `LocalService` has one, named `local`."""

    name: str
    running: int
    """The streams that hold one of its slots."""
    concurrency: int | None
    retries: dict[str, int]
    """By cause, since it started."""
    output_tokens: int
    """Since it started. Until a provider reports a stream's usage, it is an estimate."""
    halted: str | None = None
    """The error for which it can run no stream, such as a bad key."""
    setup: str | None = None
    """A digest of its model and tools: equal for workers that would ask the same."""
    model: str | None = None
    trouble: str | None = None
    """Why its requests are waiting now: an outage, a bad key or a rate limit."""
    uptime: float = 0
    """Seconds since it started."""
    stopping: bool = False
    """It takes no more streams, and is waiting for its tools to finish."""
    awaiting_approval: list[str] = []
    """The ids of its streams that wait for a person's yes or no."""
    fixed: list[str] = []
    """What a job may not change here, of `system`, `tools` and `output`."""
    max_tokens: int | None = None
    """The most that a job may ask for in one reply."""


class Service(Protocol):
    """What `LocalService` and `RedisService` both offer."""

    @property
    def store(self) -> Store:
        """A submitted stream is in here, as pending, by the time `submit` returns."""
        ...

    async def submit(self, id: str, job: Job, *, max_pending: int | None = None) -> bool:
        """Store a job and have it run. Returns False if this very job was submitted before.

        Raises `IdConflict` if the id has another job, `BacklogFull` if `max_pending` streams wait already,
        and `ConfigError` for a job that is not allowed.
        """
        ...

    async def abort(self, id: str) -> bool:
        """End a stream, wherever it is. Returns whether there was such an unfinished stream."""
        ...

    async def retry(self, id: str) -> bool:
        """Carry on a stream that has failed or was aborted. Returns whether there was such a stream."""
        ...

    async def tell(self, id: str, key: str, value: Any) -> bool:
        """`Stream.tell`, durably, from any process. A key's first value stands.

        Returns False if there is no such unfinished stream, or the key has another value.
        """
        ...

    def follow(self, id: str, after: int = 0) -> AsyncIterator[Sequence[tuple[int, Entry]]]:
        """As `Store.read`, then each later batch as it is stored, until the stream has finished.

        It is a plain iterator that holds no cancel scope or task, so a reader may time out, pause or
        leave at any point. A slow reader holds up nobody and buffers nothing.
        """
        ...

    async def workers(self) -> Sequence[WorkerInfo]:
        """The workers that are alive."""
        ...

    async def trouble(self) -> str | None:
        """Why streams that need a request are waiting now, if it is for more than a free slot."""
        ...
