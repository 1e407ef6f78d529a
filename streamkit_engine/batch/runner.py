"""What a job needs from whatever runs its rows: this process, or workers."""

from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from ..agents.answers import Output
from ..chunks import Usage
from ..journal import Entry, SQLiteJournal
from ..state import Status
from .cost import Pricing
from .inputs.builder import Prompt
from .items import Item, Model, Outcome

TAILS = 5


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


class Unstored(dict[str, Entry]):
    """With no journal, all there is to look up is how far the streams that were stopped had come."""

    async def statuses(self, ids: Sequence[str]) -> dict[str, Status]:
        return {id: entry.status for id, entry in (await self.entries(ids)).items()}

    async def entries(self, ids: Sequence[str]) -> dict[str, Entry]:
        return {id: self[id] for id in ids if id in self}


OnEnd = Callable[[Item, Outcome], None]
Feed = Callable[[int], AsyncIterable[Sequence[Item]]]
"""Gives the items that are to run on the model of this number."""


class Runner(Protocol):
    @property
    def models(self) -> Sequence[Model]: ...

    @property
    def output(self) -> Output | None:
        """The job's `output_type`."""
        ...

    @property
    def pricing(self) -> Pricing: ...

    @property
    def results(self) -> Results:
        """Where each item's end is by the time that `on_end` hears of it, if there is a journal."""
        ...

    @property
    def stopped_by(self) -> BaseException | None:
        """The first error for which it left rows untried: one that every request would meet, or a limit."""
        ...

    def using(self, journal: SQLiteJournal | None, *, dry: bool) -> AbstractAsyncContextManager[object]:
        """The block in which it can be used. With `dry`, the journal is read-only."""
        ...

    def request(self, model: int, prompt: Prompt, params: dict[str, Any]) -> Any:
        """All that decides a row's answer."""
        ...

    def require_sendable(self, model: int, params: dict[str, Any]) -> None:
        """Raise the `ConfigError` with which a row that has these parameters would fail, if it is known."""
        ...

    async def run(self, feed: Feed, on_end: OnEnd) -> None:
        """Return once every item has ended, or has been left for a later run."""
        ...

    def wind_down(self) -> None:
        """Start nothing more, and let what runs end."""
        ...

    def stop(self, *, gently: bool = False) -> None:
        """Leave every unfinished row for a later run. With `gently`, tools that are running end first."""
        ...

    def activity(self) -> Activity: ...
