"""The requests that one stream makes of one endpoint.

A refusal may teach the endpoint something (writer.py, endpoint.py). The request is then made again at once,
but only if it has changed, and only `_MOST_LESSONS` times.
"""

from collections.abc import Sequence
from functools import partial
from logging import INFO

import msgspec
from msgspec.structs import replace

from ..adapters import Decoder
from ..adapters.formats.conversation import Conversation
from ..adapters.formats.format import Body
from ..errors import ProviderError
from ..resume.attempt import LiveAttempt
from ..resume.joins import JoinKind
from ..resume.route import Plan, Policy, Route
from ..resume.source import Sink
from ..runtime.log import log
from . import exchange
from .curl.transfer import Request
from .curl.transport import Transport
from .endpoint import Endpoint
from .writer import Params, Settings

_MOST_LESSONS = 5
_FROM_THE_START = (JoinKind.RESTART, JoinKind.ECHO, JoinKind.REPLAY)  # later on, a tag is only text


class Question(msgspec.Struct, gc=False):
    """What a stream asks, of whichever endpoint."""

    turns: Conversation
    params: Params
    input_tokens: int = 0
    """By estimate."""


class EndpointRoute(Route):
    """It knows how to ask. A subclass decides what."""

    headers: Sequence[str] = ()
    _lessons = 0
    _settings: Settings | None = None
    """Of the last body that was written."""

    def __init__(
        self, transport: Transport, endpoint: Endpoint, policy: Policy, question: Question, sink: Sink
    ) -> None:
        self.model, self.limits, self.policy = endpoint.model, endpoint.limits, policy
        self.input_tokens = question.input_tokens
        self._transport = transport
        self._home = self._endpoint = endpoint  # the second may become its twin on Responses
        self._question, self._params = question, question.params
        self._sink = sink
        if self._params:
            for name in ("max_tokens", *endpoint.format.max_tokens):
                if type(self._params.get(name)) is int:
                    self.max_tokens = self._params[name]

    @property
    def is_attached(self) -> bool:
        """A reply is going on at the provider, which the next attempt will go back to."""
        return False

    def _body(self) -> Body:
        params = self._params
        self._endpoint = endpoint = self._home.serving(params) if params else self._home
        self._settings = endpoint.writer.settings(params)
        return endpoint.writer.body(self._question.turns, params, self._settings)

    def _plan(self, join: JoinKind, body: Body, version: str | None = None) -> Plan:
        request = self._endpoint.request(body, version=version)
        if self.headers:
            request = replace(request, headers=self.headers)
        return Plan(join, partial(self._stream, request, self._new_decoder(join)), self._endpoint.address)

    def _new_decoder(self, join: JoinKind) -> Decoder:
        return self._endpoint.new_decoder(
            # The whole limit holds for a continuation too, since it may begin with an echo.
            max_tokens=self._settings.token_limit if self._settings else None,
            one_choice=True,
            think_tags=join in _FROM_THE_START,
        )

    async def _stream(self, request: Request, decoder: Decoder, attempt: LiveAttempt) -> None:
        await exchange.stream(self._transport, request, decoder, attempt, self._endpoint.credentials)
        if self._lessons and attempt.started:
            self._endpoint.writer.confirm(self._question.params, self._params)

    def recovers(self, plan: Plan, error: BaseException) -> bool:
        if not (isinstance(error, ProviderError) and is_refusal(error) and error.status in (400, 422)):
            return False
        if self._settings is None or self._lessons >= _MOST_LESSONS:
            return False
        endpoint = self._endpoint
        self._params = params = endpoint.learn(self._params, error)
        if self._home.serving(params) is endpoint and endpoint.writer.settings(params) == self._settings:
            return False
        log(INFO, "request.adapted", stream=self._sink.id, model=self.model)
        self._lessons += 1
        return True


def is_refusal(error: BaseException) -> bool:
    """The provider will not take this request, though it may take another."""
    return isinstance(error, ProviderError) and not (error.retryable or error.fatal)
