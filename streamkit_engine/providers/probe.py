"""Find out what an endpoint does with a trailing assistant message, by asking it to go on counting.

Each probe is sent once for an endpoint, however many streams need it. Only a count that goes on in the right
place is proof: the text's in the text, and the thinking's in the thinking.
"""

from collections.abc import Callable
from functools import partial
from logging import INFO

import anyio
from tenacity import stop_after_attempt

from ..adapters.formats.format import Body
from ..adapters.formats.openai_chat.messages import SIGNED_THINKING
from ..errors import StreamError
from ..messages import Message
from ..policies import Retry, Timeouts
from ..resume.attempt import Attempt
from ..resume.joins import JoinKind
from ..resume.loop import RetryLoop
from ..resume.route import Plan, Policy
from ..resume.source import Sink
from ..runtime.log import log
from ..runtime.slices import TimeSlices
from ..state import StreamState
from .asking import EndpointRoute, Question, is_refusal
from .curl.transport import Transport
from .endpoint import Endpoint
from .preset import Prefill, ThinkingPrefill
from .writer import Params, encode

_TURNS = [Message("user", "Count from 1 to 20, separated by commas.")]
_PREFIX = "Here goes: 1, 2, 3, 4,"
# A model that takes the prefill for an earlier turn may count on too, but not with a leading space.
_NEXT = " 5"
_THOUGHT = "They want the numbers from one to twenty, in order, with a comma after each of them but the last."
_THOUGHT_TOKENS = 12  # at the least, under any tokenizer; the tags around it are fewer
# Too few to write the prefix again, as a model that takes it for an earlier turn does: a repeat is an echo.
_PARAMS = {"max_tokens": 4, "temperature": 0}
_POLICY = Policy(Retry(stop=stop_after_attempt(3)), Timeouts(total=60))
_AGAIN_AFTER = 30.0  # seconds, if the endpoint could not be reached

AddPrefill = Callable[[Body], Body]


async def probe_prefill(transport: Transport, endpoint: Endpoint) -> JoinKind | None:
    """How a prefilled reply must be joined; `RESTART` if it is no continuation, and None if none came."""
    prefill = endpoint.preset.prefill or Prefill()
    add = partial(prefill.added_to, format=endpoint.format, text=_PREFIX)
    reply = await _reply_to(transport, endpoint, _PARAMS, add, prefill.version)
    if reply is not None:
        endpoint.prefill_kind = _kind_shown_by(reply.text)
    return endpoint.prefill_kind


def _kind_shown_by(text: str) -> JoinKind:
    if text.startswith(_NEXT):
        return JoinKind.PREFILL
    return JoinKind.ECHO if text.startswith(_PREFIX + _NEXT) else JoinKind.RESTART


async def probe_thinking(
    transport: Transport, endpoint: Endpoint, body: Body, *, finished: bool
) -> ThinkingPrefill | None:
    """The way in which the endpoint continues thinking or, if that has `finished`, the text after it.

    The probes think as `body` does, since its switches change the prompt that the server writes.
    """
    params = _PARAMS | {name: body[name] for name in endpoint.format.thinking_switches if name in body}

    async def ask(way: ThinkingPrefill, thinking: str, text: str) -> StreamState:
        add = partial(way.added_to, preset=endpoint.preset, thinking=thinking, text=text)
        return await _reply_to(transport, endpoint, params, add, way.after.version) or StreamState()

    for way in endpoint.preset.thinking_prefills:
        if way.during and not _thinks_on(await ask(way, _PREFIX, "")):
            continue
        if not finished:
            return way if way.during else None
        reply = await ask(way, _THOUGHT, _PREFIX)
        if reply.reasoning or not reply.text.startswith(_NEXT):
            return None
        if way.during:
            return way
        # A server may drop the thinking and count on regardless. It has read it if the prompt has grown.
        bare = (await ask(way, "", _PREFIX)).usage.input_tokens
        return way if bare and reply.usage.input_tokens >= bare + _THOUGHT_TOKENS else None
    return None


def _thinks_on(reply: StreamState) -> bool:
    native = reply.done and reply.done.native
    is_signed = native and any(field in native.content for field in SIGNED_THINKING)
    return reply.reasoning.startswith(_NEXT) and not is_signed


class _ProbeRoute(EndpointRoute):
    headers = ("X-Streamkit-Probe: prefill",)  # so that a server's logs can tell it from the user's requests
    add_prefill: AddPrefill
    version: str | None

    async def plan(self, attempt: Attempt) -> Plan:
        return self._plan(JoinKind.RESTART, self.add_prefill(self._body()), self.version)


async def _reply_to(
    transport: Transport, endpoint: Endpoint, params: Params, add_prefill: AddPrefill, version: str | None
) -> StreamState | None:
    """It is empty if the probe was refused, and None if the endpoint could not be reached."""
    replies = endpoint.probe_replies
    key = encode(add_prefill({**params, endpoint.format.turns_field: []}))
    if key in replies:
        return replies[key]
    async with endpoint.probing:
        if key not in replies and anyio.current_time() >= endpoint.next_probe_at:
            sink = Sink("prefill-probe", StreamState(), TimeSlices())
            route = _ProbeRoute(transport, endpoint, _POLICY, Question(_TURNS, params), sink)
            route.add_prefill, route.version = add_prefill, version
            route.limits = None  # the stream that needs it has been admitted, and waits
            try:
                await RetryLoop([route], sink).run()
                replies[key] = sink.state
            except StreamError as error:
                if is_refusal(error):
                    replies[key] = StreamState()
                else:
                    endpoint.next_probe_at = anyio.current_time() + _AGAIN_AFTER
            log(INFO, "endpoint.probed", model=endpoint.model, answered=sink.state.done is not None)
        return replies.get(key)
