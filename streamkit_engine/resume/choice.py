"""Which route gets a stream's next attempt.

Routes are tried in order, and one that is left is not come back to. The route that wrote the text that stands
is its author. Only the author may continue that text; any other replaces it.
"""

from collections.abc import Collection, Sequence
from logging import INFO

from ..adapters.failures import classify
from ..policies.limits import Applicant
from ..policies.tickets import Ticket
from ..runtime.log import log
from .memo import Key
from .route import Route
from .source import Sink

_AUTHOR = Key("author", str)
_FIRST = "first"


class RouteChoice:
    """For one run of one stream."""

    __slots__ = ("_applicant", "_index", "_name", "_routes", "_sink", "route")

    def __init__(self, routes: Sequence[Route], sink: Sink) -> None:
        self._routes, self._sink = routes, sink
        self._index, self._name, self.route = 0, _FIRST, routes[0]
        self._apply()

    @property
    def has_fallback(self) -> bool:
        return self._index + 1 < len(self._routes)

    def fall_back(self, error: BaseException) -> bool:
        """Go on to the next route, if there is one and `error` is not a bug in the program."""
        if not self.has_fallback or classify(error) is None:
            return False
        log(INFO, "stream.fallback", stream=self._sink.id, attempt=self._sink.attempts)
        self._index += 1
        self.route = self._routes[self._index]
        # By model too, since the run that wrote a journal may have had other fallbacks.
        self._name = f"{self._index} {self.route.model}"
        self._apply()
        return True

    @property
    def is_author(self) -> bool:
        return bool(self._sink.memo.get(_AUTHOR.name, _FIRST) == self._name)

    def become_author(self) -> None:
        if not self.is_author:
            self._sink.remember(_AUTHOR, self._name)

    def _apply(self) -> None:
        route = self.route
        self._applicant = Applicant(
            route.input_tokens,
            route.max_tokens,
            route.prober,
            self.has_fallback,
            self._sink.patient,
            route.prefixes,
        )

    async def admit(self, avoid: Collection[int] = ()) -> Ticket | None:
        """Wait for the route's turn, or raise why it will not come. The ticket names a member of its pool."""
        if self.route.limits is None:
            return None
        self._applicant.avoid, self._applicant.only = avoid, self.route.only
        return await self.route.limits.admit(self._applicant)
