"""Whether a cut answer can be continued, and with which request.

These are functions of an endpoint, a body in its format and the state so far. It does not matter who wrote
the body, and it is never changed. Under `resume="auto"`, each way needs the preset to know of it, and a probe
to prove it:

    cut in the text                        the text is a prefill
    cut in the thinking                    the thinking is a prefill
    cut in the text after the thinking     both are

Signed thinking is never continued: no preset whose vendor signs it has a way, and a probe rejects it too.
"""

from typing import NamedTuple

from ..adapters.formats.format import Body, Format, lookup, put
from ..messages import Message
from ..resume.joins import JoinKind
from ..state import StreamState
from .curl.transport import Transport
from .endpoint import Endpoint
from .preset import Prefill
from .probe import probe_prefill, probe_thinking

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
    transport: Transport, endpoint: Endpoint, body: Body, state: StreamState, *, however_short: bool = False
) -> Continuation | None:
    """How to get the rest of the answer to `body`, or None if it must be asked afresh.

    It follows the endpoint's `resume` mode, and may first probe the endpoint. `however_short` is for a caller
    who cannot start again.
    """
    format, text = endpoint.format, state.text
    if endpoint.resume == "restart" or not format.can_continue(body):
        return None
    is_worth_a_probe = however_short or len(text) + len(state.reasoning) >= _SHORTEST_CONTINUED
    if is_worth_a_probe and endpoint.resume != "prompt" and state.reasoning.strip():
        rest = await _with_thinking(transport, endpoint, body, state)
        if rest:
            return rest
    shortened = _less(state.text_tokens, body, format)
    if shortened is None or not text.strip():
        return None
    if endpoint.resume == "prompt":
        turns = [Message("assistant", text), Message("user", _CARRY_ON)]
        return Continuation(JoinKind.PROMPT, format.extended(shortened, turns))
    join: JoinKind | None = JoinKind.UNCHECKED_PREFILL
    if endpoint.resume == "auto":
        may_work = is_worth_a_probe and endpoint.preset.prefill and _is_only_text(body, state)
        join = await probe_prefill(transport, endpoint) if may_work else None
    if join is None or join is JoinKind.RESTART:
        return None
    prefill = endpoint.preset.prefill or Prefill()
    return Continuation(join, prefill.added_to(shortened, format, text.rstrip()), prefill.version)


def _is_only_text(body: Body, state: StreamState) -> bool:
    will_think = lookup(body, "thinking.type") not in (None, "disabled")  # and thinking cannot follow text
    return not (state.reasoning or state.tool_calls or state.attachments or will_think)


async def _with_thinking(
    transport: Transport, endpoint: Endpoint, body: Body, state: StreamState
) -> Continuation | None:
    """Any tool calls are taken back. The model comes to them again, without thinking it all over."""
    text = state.text.rstrip()
    thinks_again = text and state.finished_reasoning != state.reasoning
    if thinks_again or state.attachments or any(call.server for call in state.tool_calls):
        return None
    shortened = _less(state.text_tokens + state.reasoning_tokens, body, endpoint.format)
    way = shortened and await probe_thinking(transport, endpoint, body, finished=bool(text))
    if not (shortened and way):
        return None
    # The template writes its own line break after the opening tag, which some servers also stream.
    rest = way.added_to(shortened, endpoint.preset, state.reasoning.strip(), text)
    return Continuation(JoinKind.PREFILL if text else JoinKind.THINKING, rest, way.after.version)


def _less(spent: int, body: Body, format: Format) -> Body | None:
    """The body with what is left of its token limit, or None if nothing is."""
    limit = format.token_limit(body)
    if limit is None:
        return body
    place, tokens = limit
    return put(body, place, tokens - spent) if tokens > spent else None
