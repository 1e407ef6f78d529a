"""How a `Client` makes each attempt: afresh, or continuing in the best way that is sure to be right."""

from functools import partial

from ..adapters import Checkpoint, Decoder, GeminiDecoder
from ..errors import Unfinished
from ..resume.attempt import Attempt, LiveAttempt
from ..resume.checkpoints import drop_checkpoint, go_on_from_checkpoint, keep_checkpoint, stored_checkpoint
from ..resume.joins import JoinKind
from ..resume.route import Plan
from . import exchange
from .asking import EndpointRoute, is_refusal
from .continuing import continuation
from .curl.transfer import Request

_MOST_HOPS = 100  # each is tens of thousands of tokens, so only a server that never ends comes near


class ContinuingRoute(EndpointRoute):
    _refused = False
    """The endpoint would not take a continuation of this stream."""

    async def plan(self, attempt: Attempt) -> Plan:
        body = self._body()
        if (attempt.text_so_far or attempt.reasoning_so_far) and not self._refused:
            rest = await continuation(self._transport, self._endpoint, body, self._sink.state)
            if rest:
                return self._plan(*rest)
        return self._plan(JoinKind.RESTART, body)

    def recovers(self, plan: Plan, error: BaseException) -> bool:
        if super().recovers(plan, error):
            return True
        if is_refusal(error) and plan.join.continues and not self._refused:
            self._refused = True
            return True
        return False


class CheckpointRoute(ContinuingRoute):
    """Gemini's long replies: the same request with the last `continuationToken` gets what follows it.

    That is how a reply goes on after a cut or a crash, and also after `CONTINUATION`, whatever `resume` says.
    """

    _hops = 0

    async def plan(self, attempt: Attempt) -> Plan:
        is_unwanted = self._endpoint.resume == "restart" and not isinstance(attempt.error, Unfinished)
        if is_unwanted or stored_checkpoint(self._sink) is None:
            return await super().plan(attempt)
        if attempt.reasoning_so_far != self._sink.state.reasoning:  # it is another route's, of the same model
            return await super().plan(attempt)
        body, decoder = self._body(), self._new_decoder(JoinKind.CHECKPOINT)
        assert isinstance(decoder, GeminiDecoder)
        token = go_on_from_checkpoint(self._sink, self.model, attempt.text_so_far, decoder)
        if token is None:
            return await super().plan(attempt)
        request = self._endpoint.request({**body, "continuationToken": token})
        return Plan(JoinKind.CHECKPOINT, partial(self._stream, request, decoder), self._endpoint.address)

    async def _stream(self, request: Request, decoder: Decoder, attempt: LiveAttempt) -> None:
        assert isinstance(decoder, GeminiDecoder)
        kept: Checkpoint | None = decoder.checkpoint

        def keep() -> None:
            nonlocal kept
            is_dropped = attempt.ended and attempt.error is None  # it has finished, or lost a race
            if decoder.checkpoint is not kept and not is_dropped:
                kept = decoder.checkpoint
                keep_checkpoint(self._sink, self.model, kept)

        credentials = self._endpoint.credentials
        try:
            await exchange.stream(self._transport, request, decoder, attempt, credentials, on_batch=keep)
        finally:
            keep()

    def recovers(self, plan: Plan, error: BaseException) -> bool:
        if isinstance(error, Unfinished):
            self._hops += 1
            return self._hops <= _MOST_HOPS
        if plan.join is JoinKind.CHECKPOINT and is_refusal(error):
            drop_checkpoint(self._sink)  # it has expired, or belongs to another key
        return super().recovers(plan, error)
