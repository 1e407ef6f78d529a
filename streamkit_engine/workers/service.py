"""Streams that are submitted by id and run elsewhere or later: what the HTTP app and `run` talk to."""

from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, Protocol

import msgspec

from ..errors import ConfigError
from ..journal.store import Store
from ..queue import Statistics, Stream
from ..queue.journal import Entry


class Job(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What is asked. Keys and endpoints are the settings of whoever runs it, and never part of this."""

    messages: list[dict[str, Any]] = []
    params: dict[str, Any] = {}
    source: str | None = None
    """The name of a registered source factory, to use instead of the model."""


class IdConflict(ConfigError):
    """The id is already in use for another request."""


class WorkerInfo(msgspec.Struct, frozen=True):
    name: str
    running: int
    concurrency: int | None
    retries: dict[str, int]
    output_tokens: int
    """Since it started, streams that are still running included."""
    halted: str | None = None
    """The error for which it has stopped taking streams, such as a bad key."""
    setup: str | None = None
    """A digest of its model and tools: equal for workers that would ask the same."""
    model: str | None = None


def output_tokens(statistics: Statistics, running: Iterable[Stream]) -> int:
    """Most providers report usage only at the end, so a running stream's is an estimate."""
    finished = statistics.usage.output_tokens + statistics.usage.unreported_tokens
    return finished + sum(stream.state.generated_tokens for stream in running)


class Service(Protocol):
    @property
    def store(self) -> Store:
        """A submitted stream is in here, as pending, by the time `submit` returns."""
        ...

    async def submit(self, id: str, job: Job) -> bool:
        """Returns False if this very job was submitted before. Raises `IdConflict` for another job."""
        ...

    async def abort(self, id: str) -> bool:
        """Returns whether there was such an unfinished stream."""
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

    async def workers(self) -> Sequence[WorkerInfo]: ...
