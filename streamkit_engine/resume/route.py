"""A route is one way to get an answer: a model at its endpoint, or a user's pair of factories."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ..chunks import Chunk
from ..errors import ConfigError
from ..policies import Limits, Retry, Timeouts
from ..policies.tickets import Prober
from .attempt import Attempt, LiveAttempt
from .driver import drive
from .joins import JoinKind
from .source import Factory

OnRetry = Callable[[Attempt], object]


@dataclass(frozen=True, slots=True)
class Policy:
    """How a route's attempts are made."""

    retry: Retry
    timeouts: Timeouts
    hedge: float | None = None
    on_retry: tuple[OnRetry, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.retry, Retry):
            raise ConfigError(f"retry= takes Retry(stop=stop_after_attempt(5), ...); got {self.retry!r}")
        if not isinstance(self.timeouts, Timeouts):
            raise ConfigError(f"timeouts= takes Timeouts(idle=30, ...); got {self.timeouts!r}")
        if self.hedge is not None and not self.hedge > 0:
            raise ConfigError(f"hedge is a delay in seconds, above 0; got {self.hedge}")

    def under(self, outer: "Policy") -> "Policy":
        """For a fallback: what it was not given, it takes from the source that it stands in for."""
        return Policy(
            outer.retry if self.retry is _USUAL_RETRY else self.retry,
            outer.timeouts if self.timeouts is _USUAL_TIMEOUTS else self.timeouts,
            self.hedge or outer.hedge,
            tuple(dict.fromkeys(outer.on_retry + self.on_retry)),
        )


_USUAL_RETRY, _USUAL_TIMEOUTS = Retry(), Timeouts()


def make_policy(
    retry: Retry | None = None,
    timeouts: Timeouts | None = None,
    hedge: float | None = None,
    on_retry: OnRetry | None = None,
) -> Policy:
    """From a user's options."""
    return Policy(retry or _USUAL_RETRY, timeouts or _USUAL_TIMEOUTS, hedge, (on_retry,) if on_retry else ())


class Plan(NamedTuple):
    """How one attempt is to be made."""

    join: JoinKind
    run: Callable[[LiveAttempt], Awaitable[None]]
    """Makes the request, inside the attempt's time limits. It fails the attempt, and does not raise."""
    endpoint: str | None = None
    """For the ledger."""


class Route(ABC):
    """It serves one run of one stream, so it may keep state from attempt to attempt."""

    policy: Policy
    model: str | None = None
    limits: Limits | None = None
    input_tokens = 0
    """By estimate, for a limit on tokens; as is `max_tokens`."""
    max_tokens: int | None = None
    may_race = True
    """Two of its requests can run at once, so it can be hedged."""
    prefixes: Sequence[Hashable] = ()
    """They stand for the request's starts, longest first, which a member of a pool may have cached."""
    only: int | None = None
    """The member of a pool that the stream is bound to."""
    prober: Prober | None = None

    def at(self, member: int) -> "Route":
        """The route through one member of a pool."""
        return self

    @abstractmethod
    async def plan(self, attempt: Attempt) -> Plan:
        """Called once the attempt has been admitted."""

    def recovers(self, plan: Plan, error: BaseException) -> bool:
        """Whether only this way of asking has failed, so that the next plan may go at once, uncounted."""
        return False

    async def abandon(self) -> None:  # noqa: B027
        """The stream has ended unfinished: stop whatever would go on without its connection."""


ResumeFactory = Callable[[Attempt], AsyncIterable[Chunk] | Awaitable[AsyncIterable[Chunk]]]


@dataclass
class FactoryRoute(Route):
    start: Factory
    resume: ResumeFactory | None
    policy: Policy
    limits: Limits | None = None
    prober: Prober | None = None

    async def plan(self, attempt: Attempt) -> Plan:
        if self.resume and attempt.text_so_far:
            return Plan(JoinKind.APPEND, partial(drive, partial(self.resume, attempt)))
        return Plan(JoinKind.RESTART, partial(drive, self.start))
