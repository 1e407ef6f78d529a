"""How a `Client` makes each attempt: afresh, or continuing in the best way that is sure to be right."""

from collections.abc import Mapping
from functools import partial
from logging import INFO
from typing import Any

import anyio

from ..attempts import OneRoute, Policy
from ..errors import ProviderError, StreamError
from ..intake import Intake
from ..joins import Way
from ..log import log
from ..messages import Message
from ..policies import Retry, Timeouts
from ..routes import Attempt, Plan, Route
from ..source import Sink, Turns
from ..state import CHARS_PER_TOKEN, StreamState
from . import exchange, formats
from .endpoint import Endpoint, encode
from .formats import Body, lookup, put
from .presets import Prefill
from .transfer import Request
from .transport import Transport

_SHORTEST_CONTINUED = 32  # characters; below this a restart costs next to nothing
_CARRY_ON = (
    "Your last message was cut off. Continue it exactly where it stopped, "
    "without repeating it and without any comment."
)
# A grammar starts again from its first rule, and thinking cannot follow text.
_FORBID_CONTINUING = (
    *("response_format.json_schema", "response_format.schema", "text.format.schema", "output_config.format"),
    *("output_format", "json_schema", "grammar", "structured_outputs", "guided_json", "guided_regex"),
    *("guided_grammar", "guided_choice", "generationConfig.responseMimeType", "tool_choice.name"),
    "tool_choice.function",
)

_PROBE_PROMPT = "Count from 1 to 20, separated by commas."
_PROBE_PREFIX = "Here goes: 1, 2, 3, 4,"
# Too few to write the prefix again, as a model that takes it for an earlier turn does: a repeat is an echo.
_PROBE_TOKENS = 4
_PROBE_POLICY = Policy(Retry(stop=lambda state: state.attempt_number >= 3), Timeouts(total=60))
_PROBE_AGAIN = 30.0


class ClientRoute(Route):
    def __init__(
        self,
        transport: Transport,
        endpoint: Endpoint,
        turns: formats.Turns,
        params: Mapping[str, Any],
        sink: Sink,
    ) -> None:
        self.model, self.limits = endpoint.model, endpoint.limits
        self._transport = transport
        self._endpoint = endpoint
        self._turns, self._params = turns, params
        self._sink = sink
        self._refused = False

    def _body(self, *more: Message) -> Body:
        return self._endpoint.body([*self._turns, *more], self._params)

    async def plan(self, attempt: Attempt) -> Plan:
        body, text = self._body(), attempt.text_so_far
        limit = self._endpoint.format.token_limit(body)
        left = limit[1] - self._sink.state.text_tokens if limit else None
        if not text.strip() or self._refused or (left is not None and left < 1):
            return self._plan(Way.RESTART, body)
        way = await self._way_to_continue(body, text)
        if way is Way.RESTART:
            return self._plan(way, body)
        if way is Way.PROMPT:
            body, version = self._body(Message("assistant", text), Message("user", _CARRY_ON)), None
        else:
            body, version = self._prefilled(text.rstrip())
        return self._plan(way, put(body, limit[0], left) if limit else body, version)

    async def _way_to_continue(self, body: Body, text: str) -> Way:
        endpoint, state = self._endpoint, self._sink.state
        last = body[endpoint.format.turns_field][-1]
        if (
            endpoint.resume == "restart"
            or last.get("role") in ("assistant", "model")  # the user's own prefill
            or any(lookup(body, place) for place in _FORBID_CONTINUING)
            or lookup(body, "response_format.type") == "json_object"
        ):
            return Way.RESTART
        if endpoint.resume != "auto":
            return Way.PROMPT if endpoint.resume == "prompt" else Way.UNCHECKED_PREFILL
        if (
            endpoint.preset.prefill is None
            or len(text) < _SHORTEST_CONTINUED
            or state.reasoning
            or state.tool_calls
            or state.attachments
            or lookup(body, "thinking.type") not in (None, "disabled")
        ):
            return Way.RESTART
        return await probe(self._transport, endpoint) or Way.RESTART

    def _prefilled(self, text: str) -> tuple[Body, str | None]:
        prefill = self._endpoint.preset.prefill or Prefill()
        body = {**self._body(Message("assistant", text)), **prefill.body}
        body[self._endpoint.format.turns_field][-1].update(prefill.message)
        return body, prefill.version

    def _plan(self, way: Way, body: Body, version: str | None = None) -> Plan:
        request = self._endpoint.request(body, version=version)
        limit = self._endpoint.format.token_limit(body)
        # An inline image is billed by its area, at a small fraction of its base64 length.
        size = len(request.body or b"") if b"base64" not in (request.body or b"") else _size_of_text(body)
        self.input_tokens, self.max_tokens = size // CHARS_PER_TOKEN, limit[1] if limit else None
        return Plan(way, partial(self._stream, request))

    async def _stream(self, request: Request, intake: Intake, deadline: float) -> None:
        endpoint = self._endpoint
        await exchange.stream(self._transport, request, endpoint.new_decoder(), intake, endpoint.secrets)

    def recovers(self, plan: Plan, error: BaseException) -> bool:
        if _is_refusal(error) and plan.way.continues:
            self._refused = True
            return True
        return False


def _is_refusal(error: BaseException) -> bool:
    """The provider will not take this request, though it may take another."""
    return isinstance(error, ProviderError) and not (error.retryable or error.fatal)


def _size_of_text(value: Any) -> int:
    if isinstance(value, str):
        return 4000 if len(value) > 4000 and " " not in value else len(value)
    if isinstance(value, dict | list):
        return sum(map(_size_of_text, value.values() if isinstance(value, dict) else value))
    return len(encode(value))


class _ProbeRoute(ClientRoute):
    async def plan(self, attempt: Attempt) -> Plan:
        return self._plan(Way.RESTART, *self._prefilled(_PROBE_PREFIX))


async def probe(transport: Transport, endpoint: Endpoint) -> Way | None:
    """Find out, once, what the endpoint does with a prefill. None if it could not be reached."""
    async with endpoint.probing:
        if endpoint.prefill_way is None and anyio.current_time() >= endpoint.next_probe_at:
            sink = Sink("prefill-probe", StreamState(), Turns())
            turns, params = [Message("user", _PROBE_PROMPT)], {"max_tokens": _PROBE_TOKENS, "temperature": 0}
            try:
                await OneRoute(_PROBE_POLICY, _ProbeRoute(transport, endpoint, turns, params, sink)).run(sink)
                endpoint.prefill_way = _way_shown_by(sink.state.text)
            except StreamError as error:
                endpoint.prefill_way = Way.RESTART if _is_refusal(error) else None
                endpoint.next_probe_at = anyio.current_time() + _PROBE_AGAIN
            found = endpoint.prefill_way
            log(INFO, "endpoint.probed", model=endpoint.model, prefill=found and found.name.lower())
        return endpoint.prefill_way


def _way_shown_by(reply: str) -> Way:
    # A model that takes the prefill for an earlier turn may count on too, but not with a leading space.
    if reply.startswith(" 5"):
        return Way.PREFILL
    return Way.ECHO if reply.startswith(f"{_PROBE_PREFIX} 5") else Way.RESTART
