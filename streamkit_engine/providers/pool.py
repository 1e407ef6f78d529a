"""One model behind one or more endpoints: replicas, or one address with several keys."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec

from ..errors import ConfigError
from ..messages import Message
from ..policies import Limits
from ..policies.tickets import Ticket
from ..resume.attempt import Attempt, LiveAttempt
from ..resume.memo import Key
from ..resume.probe import send_probe
from ..resume.route import Plan, Policy, Route
from ..resume.source import Sink
from ..runtime.json import encode
from . import exchange
from .asking import EndpointRoute
from .curl.transport import Transport
from .endpoint import Endpoint

_NEUTRAL = [Message("user", "Say hello.")], {"max_tokens": 16}  # the least that OpenAI Responses takes
_SHORTEST_PREFIX = 1024  # bytes; servers do not cache much less, and it would save little


def pair_up(base_url: str | Sequence[str] | None, api_key: Any) -> list[tuple[str | None, Any]]:
    """Each member's address and key. Two lists go together in order, and a single value serves all."""
    urls: Any = list(base_url) if isinstance(base_url, list | tuple) else [base_url]
    keys: Any = list(api_key) if isinstance(api_key, list | tuple) else [api_key] * len(urls)
    if not (urls and keys):
        raise ConfigError("a list of base URLs or of keys cannot be empty")
    if not isinstance(base_url, list | tuple):
        urls *= len(keys)
    if len(urls) != len(keys):
        raise ConfigError(
            f"{len(urls)} base URLs and {len(keys)} keys: give one key for each, or one for all"
        )
    return list(zip(urls, keys, strict=True))


class Pool:
    def __init__(
        self, endpoints: Sequence[Endpoint], limits: Limits, policy: Policy, transport: Transport
    ) -> None:
        limits.serve(len(endpoints))
        self.endpoints, self.limits, self.policy, self.transport = endpoints, limits, policy, transport

    async def probe(self, ticket: Ticket) -> None:
        """In the background, so that no stream waits for a member that is dead."""
        ask = partial(self._say_hello, self.endpoints[ticket.member])
        await self.transport.detach(partial(send_probe, ask, self.limits, self.policy.timeouts, ticket))

    async def _say_hello(self, endpoint: Endpoint, attempt: LiveAttempt) -> None:
        request = msgspec.structs.replace(
            endpoint.request(endpoint.body(*_NEUTRAL)), headers=["X-Streamkit-Probe: health"]
        )
        await exchange.stream(self.transport, request, endpoint.new_decoder(), attempt, endpoint.credentials)

    def route(self, through: Callable[[Endpoint], EndpointRoute], asked: Any, sink: Sink) -> Route:
        """`through` makes one member's route. `asked` is the tools, the system prompt and the messages."""
        self.transport.require_open()
        route = (
            through(self.endpoints[0]) if len(self.endpoints) == 1 else _PoolRoute(self, through, asked, sink)
        )
        route.prober = self.probe
        return route


class _PoolRoute(Route):
    def __init__(
        self, pool: Pool, through: Callable[[Endpoint], EndpointRoute], asked: Any, sink: Sink
    ) -> None:
        self._pool, self._through, self._sink = pool, through, sink
        first = through(pool.endpoints[0])
        self._routes = {0: first}
        self.model, self.limits, self.policy, self.may_race = (
            first.model,
            first.limits,
            first.policy,
            first.may_race,
        )
        self.input_tokens, self.max_tokens = first.input_tokens, first.max_tokens
        self.prefixes = [*_prefixes(asked, sink.id)][::-1]
        # A reply that goes on at the provider can be reached only with the key that began it.
        self._bound = None if first.may_race else Key(f"member:{self.model}", int)
        self._member = min((self._bound and self._bound.get(sink.memo)) or 0, len(pool.endpoints) - 1)

    @property
    def only(self) -> int | None:  # type: ignore[override]
        return self._member if self._bound and self._through_member(self._member).is_attached else None

    def _through_member(self, member: int) -> EndpointRoute:
        if member not in self._routes:
            self._routes[member] = self._through(self._pool.endpoints[member])
        return self._routes[member]

    def at(self, member: int) -> Route:
        if self._bound and member != self._member:
            self._sink.remember(self._bound, member)
        self._member = member
        return self._through_member(member)

    async def plan(self, attempt: Attempt) -> Plan:
        return await self._through_member(self._member).plan(attempt)

    async def abandon(self) -> None:
        await self._through_member(self._member).abandon()


def _prefixes(asked: Any, stream_id: str) -> Iterator[Hashable]:
    """Hashes of the request's starts, doubling in length. Last comes one that only an agent's steps share."""
    tools, system, turns = asked
    yield from starts_of(encode([tools, system, turns]))
    yield hash((stream_id, encode(turns[0])[:_SHORTEST_PREFIX]))


def starts_of(text: bytes) -> Iterator[Hashable]:
    length = _SHORTEST_PREFIX
    while length <= len(text):
        yield hash(text[:length])
        length *= 2
