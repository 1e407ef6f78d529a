"""`Relay`: what both doors hand their requests to."""

import traceback
from collections.abc import AsyncIterator, Hashable, Sequence
from contextlib import asynccontextmanager
from itertools import count
from logging import ERROR
from typing import Self

import anyio
import pycurl
from msgspec.structs import replace

from ..adapters.formats.dialect import Dialect
from ..adapters.formats.format import Body
from ..providers.curl.transfer import Connection
from ..providers.curl.transport import Transport
from ..providers.pool import starts_of
from ..providers.presets import PRESETS
from ..runtime.json import encode
from ..runtime.log import log
from ..runtime.tasks import task_group
from ..runtime.watchdog import Watchdog
from ..state import prompt_tokens
from .accounts import Accounts, Settings
from .call import RESPONSES, Call, Caller, Target
from .events import json_object
from .exchange import Exchange, Shared
from .passing import Passage
from .question import Question
from .stored import StoredResponses
from .tally import Tally

_STATELESS = (
    "/embeddings",
    "/completions",
    "/rerank",
    "/count_tokens",
    "/tokenize",
    "Content",
    "Contents",
    "Tokens",
)


class Relay(anyio.AsyncContextManagerMixin):
    """Its requests share connections, and those with one key and model share limits. It runs on asyncio."""

    def __init__(self, settings: Settings, tally: Tally | None = None) -> None:
        self.tally = tally or Tally()
        self._settings = settings
        self._connections: dict[tuple[bool, bool], Connection] = {}
        self._turns = count()

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        self._shared = Shared(Transport(), self._settings.policy, StoredResponses(), self.tally, Watchdog())
        self._accounts = Accounts(self._settings, self._shared.transport)
        async with self._shared.transport, task_group() as tasks:
            tasks.start_soon(self._shared.watchdog.run)
            try:
                yield self
            finally:
                self._shared.watchdog.stop()

    async def handle(self, call: Call, caller: Caller) -> None:
        """Give `caller` its reply. Returns when that has ended, or the caller has left."""
        self.tally.running += 1
        try:
            with caller.scope:
                if call.dialect:
                    await self._exchange(call, call.dialect, caller).run()
                else:
                    await self._pass(call, caller)
        except Exception as bug:  # which must cost only this caller its reply
            # Its message is left out, as it may quote a prompt or a key.
            where = "".join(traceback.format_tb(bug.__traceback__)[-2:])
            log(ERROR, "relay.bug", error=type(bug).__name__, where=where)
            caller.abort()
        finally:
            self.tally.running -= 1

    def _connection(self, call: Call, *, once: bool = False) -> Connection:
        simulated = bool(call.preset and PRESETS[call.preset].simulated)
        if (simulated, once) not in self._connections:
            timeout = self._shared.policy.timeouts.connect
            connection = Connection(timeout=timeout, http2=False) if once else Connection(timeout=timeout)
            if simulated:
                connection.avoid_proxies()
            if once:
                connection.fresh = True
                connection.options[pycurl.FORBID_REUSE] = 1  # or idle connections would pile up
            self._connections[simulated, once] = connection
        return self._connections[simulated, once]

    def _exchange(self, call: Call, dialect: Dialect, caller: Caller) -> Exchange:
        body, stored = json_object(call.body), self._shared.stored
        if body and dialect is RESPONSES and stored.correct(body):
            call = replace(call, body=encode(body))
        question = Question(call, dialect, body)
        connection = self._connection(call, once=question.has_effects)
        exchange = Exchange(self._shared, self._accounts.of(question), connection, question, caller)
        if body:
            limit = dialect.format.token_limit(body)
            exchange.input_tokens, exchange.max_tokens = prompt_tokens(body), limit[1] if limit else None
        if body and len(call.targets) > 1:
            member = stored.member_for(body)
            exchange.only = member if member is not None and member < len(call.targets) else None
            exchange.prefixes = _prefixes(dialect, body)
        return exchange

    async def _pass(self, call: Call, caller: Caller) -> None:
        shared = self._shared
        connection = self._connection(call, once=call.method == "POST" and not _is_stateless(call.targets[0]))
        await Passage(shared.transport, connection, shared.policy.timeouts, caller).run(
            call, self._in_turn(call)
        )
        self.tally.ended("passed", [])

    def _in_turn(self, call: Call) -> Sequence[Target]:
        """Work that any member can do is shared out. Files and the like are all kept at the first."""
        stored = self._shared.stored
        targets = [each._replace(url=stored.correct_url(each.url)) for each in call.targets]
        first = next(self._turns) if _is_stateless(targets[0]) else stored.member_for_url(targets[0].url) or 0
        first %= len(targets)
        return targets[first:] + targets[:first]


def _is_stateless(target: Target) -> bool:
    path = target.url.partition("?")[0]
    return path.endswith(_STATELESS) and not path.endswith("cachedContents")


def _prefixes(dialect: Dialect, body: Body) -> Sequence[Hashable]:
    system = [body.get(name) for name in ("system", "instructions", "systemInstruction")]
    return [*starts_of(encode([body.get("tools"), system, body.get(dialect.format.turns_field)]))][::-1]
