"""Find out what an endpoint does with a trailing assistant message, by asking it once to count."""

from logging import INFO

import anyio
from tenacity import stop_after_attempt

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
from .asking import EndpointRoute, is_refusal
from .curl.transport import Transport
from .endpoint import Endpoint
from .presets import Prefill

_PROMPT = "Count from 1 to 20, separated by commas."
_PREFIX = "Here goes: 1, 2, 3, 4,"
# Too few to write the prefix again, as a model that takes it for an earlier turn does: a repeat is an echo.
_TOKENS = 4
_POLICY = Policy(Retry(stop=stop_after_attempt(3)), Timeouts(total=60))
_AGAIN_AFTER = 30.0  # seconds, if the endpoint could not be reached


class _ProbeRoute(EndpointRoute):
    headers = ("X-Streamkit-Probe: prefill",)  # so that a server's logs can tell it from the user's requests

    async def plan(self, attempt: Attempt) -> Plan:
        prefill = self._endpoint.preset.prefill or Prefill()
        body = prefill.added_to(self._body(), self._endpoint.format, _PREFIX)
        return self._plan(JoinKind.RESTART, body, prefill.version)


async def probe_prefill(transport: Transport, endpoint: Endpoint) -> JoinKind | None:
    """How a prefilled reply must be joined; `RESTART` if it is no continuation, and None if none came."""
    async with endpoint.probing:
        if endpoint.prefill_kind is None and anyio.current_time() >= endpoint.next_probe_at:
            sink = Sink("prefill-probe", StreamState(), TimeSlices())
            turns, params = [Message("user", _PROMPT)], {"max_tokens": _TOKENS, "temperature": 0}
            try:
                route = _ProbeRoute(transport, endpoint, _POLICY, turns, params, sink)
                route.limits = None  # the stream that needs it has been admitted, and waits
                await RetryLoop([route], sink).run()
                endpoint.prefill_kind = _kind_shown_by(sink.state.text)
            except StreamError as error:
                endpoint.prefill_kind = JoinKind.RESTART if is_refusal(error) else None
                endpoint.next_probe_at = anyio.current_time() + _AGAIN_AFTER
            found = endpoint.prefill_kind
            log(INFO, "endpoint.probed", model=endpoint.model, prefill=found and found.name.lower())
        return endpoint.prefill_kind


def _kind_shown_by(reply: str) -> JoinKind:
    # A model that takes the prefill for an earlier turn may count on too, but not with a leading space.
    if reply.startswith(" 5"):
        return JoinKind.PREFILL
    return JoinKind.ECHO if reply.startswith(f"{_PREFIX} 5") else JoinKind.RESTART
