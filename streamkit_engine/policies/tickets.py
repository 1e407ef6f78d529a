"""The requests sent to one endpoint, numbered in the order of sending."""

from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass

_REACH = 8  # requests to look through for each stream of a streak: above the default number of attempts
_SUSPECTS = 4096

Prober = Callable[["Ticket"], Awaitable[None]]
"""Sends a neutral probe under the ticket, and settles it. It may do so in the background."""


@dataclass(slots=True)
class Ticket:
    """Permission for one request."""

    member: int
    """Which of a pool's endpoints it goes to."""
    serial: int
    stream: Hashable
    """The same for all attempts of one stream, and for no other's. None for a probe."""
    sent_at: float
    tokens: int
    """What the request was expected to cost."""
    tokens_before: int
    """The expected cost of all requests up to and including this one."""
    outages: int
    """How many the endpoint had had."""
    prober: Prober | None = None
    served: bool = False
    """Its first chunk has come."""
    failed_after: int = 0
    """If it has failed: the serial of the latest request at that moment."""


class Streak:
    """Tells trouble from noise: only trouble fails several streams' requests in a row.

    "In a row" goes by the order of sending. Failures come back sooner than answers do, so in the
    order of arrival even rare ones would bunch.
    """

    def __init__(self, length: int) -> None:
        self._length = length
        self._failed: dict[int, Hashable] = {}

    def add(self, ticket: Ticket, *, counts: bool = True) -> bool:
        """Note a failure, and say whether it is part of a streak. One that does not count breaks none."""
        failed = self._failed
        failed[ticket.serial] = ticket.stream if counts else None
        if len(failed) > 1024:
            del failed[next(iter(failed))]
        streams = set()
        for step in (-1, 1):
            for serial in range(ticket.serial, ticket.serial + _REACH * self._length * step, step):
                if serial not in failed:
                    break
                streams.add(failed[serial])
        return len(streams - {None}) >= self._length


class Suspects:
    """The streams that have failed since their last answer. Their next failure is no news."""

    def __init__(self) -> None:
        self.streams: dict[Hashable, None] = {}

    def is_first_failure(self, ticket: Ticket) -> bool:
        first = ticket.stream not in self.streams
        self.streams[ticket.stream] = None
        if len(self.streams) > _SUSPECTS:
            del self.streams[next(iter(self.streams))]
        return first
