"""The requests that one stream makes of one endpoint."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from ..adapters.formats.conversation import Conversation
from ..adapters.formats.format import Body
from ..errors import ProviderError
from ..resume.attempt import LiveAttempt
from ..resume.joins import JoinKind
from ..resume.route import Plan, Policy, Route
from ..resume.source import Sink
from ..state import prompt_tokens
from . import exchange
from .curl.transfer import Request
from .curl.transport import Transport
from .endpoint import Endpoint


class EndpointRoute(Route):
    """It knows how to ask. A subclass decides what."""

    headers: Sequence[str] = ()

    def __init__(
        self,
        transport: Transport,
        endpoint: Endpoint,
        policy: Policy,
        turns: Conversation,
        params: Mapping[str, Any],
        sink: Sink,
    ) -> None:
        self.model, self.limits, self.policy = endpoint.model, endpoint.limits, policy
        self._transport = transport
        self._endpoint = endpoint
        self._turns, self._params = turns, params
        self._sink = sink
        self.input_tokens = prompt_tokens([turns, params])
        limits = [params.get(name) for name in ("max_tokens", *endpoint.format.max_tokens)]
        self.max_tokens = next((limit for limit in limits if type(limit) is int), None)

    @property
    def is_attached(self) -> bool:
        """A reply is going on at the provider, which the next attempt will go back to."""
        return False

    def _body(self) -> Body:
        return self._endpoint.body(self._turns, self._params)

    def _plan(self, join: JoinKind, body: Body, version: str | None = None) -> Plan:
        request = self._endpoint.request(body, version=version)
        if self.headers:
            request = replace(request, headers=self.headers)
        return Plan(join, partial(self._stream, request), self._endpoint.address)

    async def _stream(self, request: Request, attempt: LiveAttempt) -> None:
        endpoint = self._endpoint
        await exchange.stream(self._transport, request, endpoint.new_decoder(), attempt, endpoint.credentials)


def is_refusal(error: BaseException) -> bool:
    """The provider will not take this request, though it may take another."""
    return isinstance(error, ProviderError) and not (error.retryable or error.fatal)
