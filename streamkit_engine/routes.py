"""A route is one way to get an answer: an endpoint, or a user's pair of factories."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from .chunks import Chunk
from .driver import drive
from .intake import Intake
from .joins import Way
from .policies import Limits
from .source import Factory


@dataclass(frozen=True, slots=True)
class Attempt:
    """What is known when an attempt is about to begin."""

    number: int
    """From 1."""
    text_so_far: str
    error: BaseException | None
    """Why the last attempt failed. None if there was none in this process."""
    delay: float = 0
    """The seconds between that failure and this attempt."""


@dataclass(frozen=True, slots=True)
class Plan:
    way: Way
    run: Callable[[Intake, float], Awaitable[None]]
    """Makes the request, given its intake and the stream's deadline."""


class Route(ABC):
    """It serves one run of one stream, so it may keep state from attempt to attempt."""

    model: str | None = None
    limits: Limits | None = None
    input_tokens = 0
    max_tokens: int | None = None
    may_race = True
    """Two of its requests can run at once, so it can be hedged."""

    @abstractmethod
    async def plan(self, attempt: Attempt) -> Plan: ...

    def recovers(self, plan: Plan, error: BaseException) -> bool:
        """Whether only this way of continuing has failed, so that the next plan may go at once."""
        return False

    async def abandon(self) -> None:  # noqa: B027
        """The stream has ended unfinished: stop whatever would go on without its connection."""


ResumeFactory = Callable[[Attempt], AsyncIterable[Chunk] | Awaitable[AsyncIterable[Chunk]]]


class FactoryRoute(Route):
    def __init__(self, start: Factory, resume: ResumeFactory | None, limits: Limits | None) -> None:
        self._start = start
        self._resume = resume
        self.limits = limits

    async def plan(self, attempt: Attempt) -> Plan:
        if self._resume and attempt.text_so_far:
            return Plan(Way.APPEND, partial(drive, partial(self._resume, attempt)))
        return Plan(Way.RESTART, partial(drive, self._start))
