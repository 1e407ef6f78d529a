"""How a `Client` makes each attempt: afresh, or continuing in the best way that is sure to be right."""

from ..resume.attempt import Attempt
from ..resume.joins import JoinKind
from ..resume.route import Plan
from .asking import EndpointRoute, is_refusal
from .continuing import continuation


class ContinuingRoute(EndpointRoute):
    _refused = False
    """The endpoint would not take a continuation of this stream."""

    async def plan(self, attempt: Attempt) -> Plan:
        body = self._body()
        if attempt.text_so_far and not self._refused:
            rest = await continuation(self._transport, self._endpoint, body, self._sink.state)
            if rest:
                return self._plan(*rest)
        return self._plan(JoinKind.RESTART, body)

    def recovers(self, plan: Plan, error: BaseException) -> bool:
        if is_refusal(error) and plan.join.continues:
            self._refused = True
            return True
        return False
