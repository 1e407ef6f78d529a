"""How a `Client` makes each attempt: afresh, or continuing in the best way that is sure to be right."""

from ..adapters.formats.format import Body, lookup, put
from ..messages import Message
from ..resume.attempt import Attempt
from ..resume.joins import JoinKind
from ..resume.route import Plan
from .asking import EndpointRoute, is_refusal
from .probe import probe_prefill

_SHORTEST_CONTINUED = 32  # characters; below this a restart costs next to nothing
_CARRY_ON = (
    "Your last message was cut off. Continue it exactly where it stopped, "
    "without repeating it and without any comment."
)


class ContinuingRoute(EndpointRoute):
    _refused = False
    """The endpoint would not take a continuation of this stream."""

    async def plan(self, attempt: Attempt) -> Plan:
        body, text = self._body(), attempt.text_so_far
        if not text.strip() or self._refused:
            return self._plan(JoinKind.RESTART, body)
        limit = self._endpoint.format.token_limit(body)
        left = limit[1] - self._sink.state.text_tokens if limit else None
        join = JoinKind.RESTART if left is not None and left < 1 else await self._how_to_continue(body, text)
        if join is JoinKind.RESTART:
            return self._plan(join, body)
        if join is JoinKind.PROMPT:
            body, version = self._body(Message("assistant", text), Message("user", _CARRY_ON)), None
        else:
            body, version = self._prefilled(text.rstrip())
        return self._plan(join, put(body, limit[0], left) if limit else body, version)

    async def _how_to_continue(self, body: Body, text: str) -> JoinKind:
        endpoint, state = self._endpoint, self._sink.state
        if endpoint.resume == "restart" or not endpoint.format.can_continue(body):
            return JoinKind.RESTART
        if endpoint.resume != "auto":
            return JoinKind.PROMPT if endpoint.resume == "prompt" else JoinKind.UNCHECKED_PREFILL
        if (
            endpoint.preset.prefill is None
            or len(text) < _SHORTEST_CONTINUED
            or state.reasoning
            or state.tool_calls
            or state.attachments
            or lookup(body, "thinking.type") not in (None, "disabled")  # thinking cannot follow text
        ):
            return JoinKind.RESTART
        return await probe_prefill(self._transport, endpoint) or JoinKind.RESTART

    def recovers(self, plan: Plan, error: BaseException) -> bool:
        if is_refusal(error) and plan.join.continues:
            self._refused = True
            return True
        return False
