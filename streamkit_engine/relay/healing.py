"""How a request is made again after a failure, if at all. It is the first of these that applies.

    the provider keeps the reply going in the background   replayed from its start
    it has effects, and may have been accepted             not at all
    nothing is committed                                   sent again
    the endpoint can continue the text                     continued
    `whole`                                                restarted
    a restart may well repeat what was shown               restarted, and swallowed while it is the same
    otherwise                                              not at all

A way that has been refused, or keeps giving a different reply, is not tried again.
"""

from typing import NamedTuple
from urllib.parse import quote, urlsplit

import anyio

from ..errors import ConfigError, ConnectFailed, RateLimited
from ..providers.asking import is_refusal
from ..providers.continuing import continuation
from ..providers.endpoint import Endpoint
from ..providers.pool import Pool
from ..resume.joins import JoinKind
from ..runtime.json import encode
from .call import Target
from .gate import Gate
from .question import Question
from .splice import Diverged, Splice
from .upstream import Refusal

_FEW_WORDS = 32  # characters
_PROBE_AGAIN = 1.0  # seconds
# A prefill lacks the text's trailing whitespace, and the model may go on with another. That shows in its
# first token, so it costs little to ask again.
_CONTINUATIONS = 5


class Way(NamedTuple):
    """One attempt's request, and how its reply joins what is committed."""

    join: JoinKind
    target: Target
    body: bytes | None
    splice: Splice | None = None

    @property
    def remedy(self) -> str:
        if self.join is JoinKind.RESTART:
            return "restarted"
        return "replayed" if self.join is JoinKind.REPLAY else "continued"


class Healing:
    """For one request. It is made when the first attempt has failed."""

    def __init__(self, question: Question, gate: Gate, pool: Pool) -> None:
        self._question, self._gate, self._pool = question, gate, pool
        self.background_id: str | None = None
        self._continuations = _CONTINUATIONS if question.streamed and question.choices == 1 else 0
        self._restarts = True

    def is_possible(self, error: BaseException, refusal: Refusal | None) -> bool:
        """Whether another attempt can be of use. A probe may yet show that it cannot."""
        if self.background_id:
            return not isinstance(error, Diverged)
        if self._question.has_effects:
            return _was_not_accepted(error, refusal)
        return self._may_restart or any(map(self._may_continue, self._pool.endpoints))

    def rules_out(self, join: JoinKind, error: BaseException) -> bool:
        """Whether `error` was the fault of this way of asking, and uses up no attempt."""
        if join is JoinKind.REPLAY or not (
            isinstance(error, Diverged) or (join.continues and is_refusal(error))
        ):
            return False
        if join.continues:
            self._continuations = self._continuations - 1 if isinstance(error, Diverged) else 0
        else:
            self._restarts = False
        return True

    @property
    def _may_restart(self) -> bool:
        question, shown = self._question, self._gate.transcript
        if question.call.whole or not shown.has_content:
            return self._restarts
        may_repeat = question.is_repeatable or shown.characters <= _FEW_WORDS
        return self._restarts and may_repeat and question.choices == 1

    def _may_continue(self, endpoint: Endpoint) -> bool:
        shown = self._gate.transcript
        if not (self._continuations and shown.has_content) or endpoint.resume == "restart":
            return False
        knows_a_way = (
            endpoint.resume != "auto" or endpoint.preset.prefill or endpoint.preset.thinking_prefills
        )
        return bool(knows_a_way) and shown.state() is not None

    async def way(self, member: int) -> Way | None:
        """None if there is none. It raises if that is not known yet, because the endpoint is out of reach."""
        call = self._question.call
        target, endpoint = call.targets[member], self._pool.endpoints[member]
        if self.background_id:
            return self._from_the_start(JoinKind.REPLAY, _replay(target, self.background_id), None)
        way = await self._continued(target, endpoint) if self._may_continue(endpoint) else None
        if way or self._may_restart:
            return way or self._from_the_start(JoinKind.RESTART, target, call.body)
        now = anyio.current_time()
        if endpoint.next_probe_at > now:
            # A `Client` can afford to restart for a while, but for us this is the only way.
            endpoint.next_probe_at = min(endpoint.next_probe_at, now + _PROBE_AGAIN)
            raise ConnectFailed("the endpoint could not be asked whether it continues an answer")
        return None

    def _from_the_start(self, join: JoinKind, target: Target, body: bytes | None) -> Way:
        if self._question.call.whole:
            self._gate.start_over()
        shown = self._gate.transcript
        return Way(
            join, target, body, Splice(self._question.dialect, shown, {}, None) if shown.last else None
        )

    async def _continued(self, target: Target, endpoint: Endpoint) -> Way | None:
        question, shown = self._question, self._gate.transcript
        state = shown.state()
        assert state
        try:
            rest = await continuation(
                self._pool.transport, endpoint, question.body(), state, however_short=not self._may_restart
            )
        except (
            ConfigError,
            AttributeError,
            LookupError,
            TypeError,
        ):  # a body that only its provider understands
            return None
        if rest is None:
            return None
        url = endpoint.request(None, version=rest.version).url if rest.version else target.url
        # With that header, the provider would take the new request for the old one.
        headers = [each for each in target.headers if each[0] != "idempotency-key"]
        kinds = {"text": rest.join, "reasoning": JoinKind.APPEND}
        if rest.join is JoinKind.THINKING:
            kinds = {"text": JoinKind.APPEND, "reasoning": rest.join}
        splice = Splice(question.dialect, shown, kinds, state.generated_tokens)
        return Way(rest.join, target._replace(url=url, headers=headers), encode(rest.body), splice)


def _was_not_accepted(error: BaseException, refusal: Refusal | None) -> bool:
    if refusal is None:
        return isinstance(error, ConnectFailed)
    return isinstance(error, RateLimited) or (
        400 <= refusal.status < 500 and refusal.status not in (408, 409)
    )


def _replay(target: Target, response_id: str) -> Target:
    url = urlsplit(target.url)
    path, query = (
        f"{url.path.rstrip('/')}/{quote(response_id, safe='')}",
        f"{url.query}&stream=true".lstrip("&"),
    )
    headers = [each for each in target.headers if not each[0].startswith(("content-", "idempotency-key"))]
    return target._replace(url=url._replace(path=path, query=query).geturl(), headers=headers)
