"""What a job needs from whatever runs its rows: this process, or workers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import msgspec

from ..chunks import Usage
from ..errors import BudgetExceeded
from ..journal import Entry
from ..state import Status, StreamState
from .inputs.builder import Prompt

TAILS = 5


class Item(msgspec.Struct, array_like=True):
    """A row of the input, ready to run."""

    number: int
    """From 0."""
    key: str
    """Its stream's id in the journal."""
    id: str | int | float
    extra: dict[str, Any]
    prompt: Prompt | None
    """None if an earlier run finished it."""
    params: dict[str, Any]


class Outcome(NamedTuple):
    status: Status
    attempts: int
    state: StreamState

    @classmethod
    def of(cls, status: Status, attempts: int, state: StreamState) -> Self:
        """A row that has not ended is pending, and so is one that the job's end stopped before it began."""
        if status is Status.ERROR and not attempts and state.error:
            error = state.error.exception()
            if error.fatal or (isinstance(error, BudgetExceeded) and error.code == "job"):
                status = Status.PENDING
        elif status is Status.ABORTED and not attempts:
            status = Status.PENDING
        return cls(status if status.finished else Status.PENDING, attempts, state)

    @classmethod
    def stored(cls, entry: Entry | None) -> Self:
        if entry is None:
            return cls(Status.PENDING, 0, StreamState())
        return cls.of(entry.status, entry.attempts, StreamState(entry.chunks))


@dataclass(frozen=True, kw_only=True)
class Activity:
    """What this run has done, and is doing."""

    running: Mapping[Status, int]
    tokens: int
    """Generated so far, by estimate where they are not yet reported."""
    usage: Usage
    retries: Mapping[str, int] | None
    """By cause; None where only the workers know."""
    tails: Sequence[tuple[object, Status, str]]


class Results(Protocol):
    """Streams by key. Unknown ones are left out."""

    async def statuses(self, ids: Sequence[str], /) -> dict[str, Status]: ...

    async def entries(self, ids: Sequence[str], /) -> dict[str, Entry]: ...


OnEnd = Callable[[Item, Outcome, BaseException | None], None]


class Runner(Protocol):
    @property
    def results(self) -> Results: ...

    def request(self, prompt: Prompt, params: dict[str, Any]) -> Any:
        """All that decides a row's answer."""
        ...

    def running(self, on_end: OnEnd) -> AbstractAsyncContextManager[None]:
        """The block in which to `submit`. Leaving it waits for the rows."""
        ...

    async def submit(self, items: Sequence[Item]) -> None:
        """Start the rows, waiting for room as need be."""
        ...

    def wind_down(self) -> None:
        """Start nothing more, and let what runs end."""
        ...

    def stop(self) -> None:
        """Leave every unfinished row for a later run."""
        ...

    def activity(self) -> Activity: ...
