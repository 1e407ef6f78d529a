"""Whether a cut answer can be continued, and with which request.

These are functions of an endpoint, a body in its format and the state so far. It does not matter who wrote
the body, and it is never changed.
"""

from typing import NamedTuple

from ..adapters.formats.format import Body, lookup, put
from ..messages import Message
from ..resume.joins import JoinKind
from ..state import StreamState
from .curl.transport import Transport
from .endpoint import Endpoint
from .preset import Prefill
from .probe import probe_prefill

_SHORTEST_CONTINUED = 32  # characters; below this a restart costs next to nothing
_CARRY_ON = (
    "Your last message was cut off. Continue it exactly where it stopped, "
    "without repeating it and without any comment."
)


class Continuation(NamedTuple):
    """The request for the rest of an answer."""

    join: JoinKind
    """How its reply relates to what stands."""
    body: Body
    version: str | None = None
    """The version of the API that takes it, for `Endpoint.request`, if that is not the usual one."""


async def continuation(
    transport: Transport, endpoint: Endpoint, body: Body, state: StreamState
) -> Continuation | None:
    """How to get the rest of the answer to `body`, or None if it must be asked afresh.

    It follows the endpoint's `resume` mode, and may first probe the endpoint.
    """
    format, text = endpoint.format, state.text
    if endpoint.resume == "restart" or not text.strip() or not format.can_continue(body):
        return None
    if limit := format.token_limit(body):
        place, left = limit[0], limit[1] - state.text_tokens
        if left < 1:
            return None
        body = put(body, place, left)
    if endpoint.resume == "prompt":
        turns = [Message("assistant", text), Message("user", _CARRY_ON)]
        return Continuation(JoinKind.PROMPT, format.extended(body, turns))
    join = await _prefill_join(transport, endpoint, body, state)
    prefill = endpoint.preset.prefill or Prefill()
    if join is JoinKind.RESTART:
        return None
    return Continuation(join, prefill.added_to(body, format, text.rstrip()), prefill.version)


async def _prefill_join(transport: Transport, endpoint: Endpoint, body: Body, state: StreamState) -> JoinKind:
    if endpoint.resume == "prefill":
        return JoinKind.UNCHECKED_PREFILL
    if (
        endpoint.preset.prefill is None
        or len(state.text) < _SHORTEST_CONTINUED
        or state.reasoning
        or state.tool_calls
        or state.attachments
        or lookup(body, "thinking.type") not in (None, "disabled")  # thinking cannot follow text
    ):
        return JoinKind.RESTART
    return await probe_prefill(transport, endpoint) or JoinKind.RESTART
