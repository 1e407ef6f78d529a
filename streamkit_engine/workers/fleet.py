"""What the service and the workers both need of Redis: the journal, the docket, and fleet.lua."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from itertools import islice
from typing import Any, Generic, Self, TypeVar

import anyio

from ..errors import JournalError, StreamkitError
from ..journal.redis.journal import JOURNAL_LUA, RedisJournal
from ..journal.redis.link import AT_ONCE, Script
from ..tasks import Signal
from .deliveries import Deliveries

Question = TypeVar("Question")
Answer = TypeVar("Answer")

_SCRIPT = Script(JOURNAL_LUA, (__package__, "fleet.lua"))
_LOOSE_AT_ONCE = 64  # few, so that the first streams go on while the rest are being queued
_CLOSED = "the connection to Redis has been closed"


class Fleet(anyio.AsyncContextManagerMixin):
    def __init__(self, url: str, *, retention: float, max_wait: float) -> None:
        self.journal = RedisJournal(url, retention=retention, max_wait=max_wait)
        self.deliveries = Deliveries(url)

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        async with self.journal, self.deliveries:
            yield self

    async def call(self, op: str, *args: Any) -> Any:
        return await self.journal.link.call(_SCRIPT, op, *args)

    async def call_for_each(self, op: str, members: Sequence[Any], *more: Any) -> list[Any]:
        return await self.journal.link.call_for_each(_SCRIPT, op, members, *more)

    async def queue(self, due: int, ids: Sequence[str]) -> None:
        """Give loose streams a task each. If that fails they stay loose, and a worker does it later."""
        if added := ids and await self.deliveries.add(ids):
            await self.call("queued", added, due)

    async def queue_loose(self) -> None:
        ids = [""]
        while ids:
            due, ids = await self.call("loose", _LOOSE_AT_ONCE)
            await self.queue(due, ids)


class Batcher(Generic[Question, Answer]):
    """Asks in one call for all who ask together. The call is made by `run`, so an asker may be cancelled."""

    def __init__(self, answer: Callable[[Sequence[Question]], Awaitable[Sequence[Answer]]]) -> None:
        self._answer = answer
        self._open: dict[Question, _Pending[Answer]] = {}
        self._asked = Signal()
        self._closed = False

    async def ask(self, question: Question) -> Answer:
        if self._closed:
            raise JournalError(_CLOSED)
        pending = self._open.setdefault(question, _Pending())
        self._asked.notify()
        await pending.wait()
        if pending.failure:
            raise JournalError(pending.failure)
        return pending.answer

    async def run(self) -> None:
        try:
            while True:
                while not self._open:
                    await self._asked.wait()
                await self._answer_some()
        finally:
            self._closed = True
            for pending in self._open.values():
                pending.notify()

    async def _answer_some(self) -> None:
        some = {question: self._open.pop(question) for question in list(islice(self._open, AT_ONCE))}
        try:
            for pending, answer in zip(some.values(), await self._answer(list(some)), strict=True):
                pending.answer, pending.failure = answer, ""
        except StreamkitError as error:
            for pending in some.values():
                pending.failure = str(error)
        finally:
            for pending in some.values():
                pending.notify()


class _Pending(Signal, Generic[Answer]):
    answer: Answer
    failure = _CLOSED
