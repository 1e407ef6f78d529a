"""What the service and the workers both need of Redis: the journal, the docket, and fleet.lua."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self

import anyio

from ..errors import JournalError
from ..journal.redis.journal import JOURNAL_LUA, RedisJournal
from ..journal.redis.link import AT_ONCE, Script
from ..runtime.batcher import Answer, Batcher, Question
from .deliveries import Deliveries

_SCRIPT = Script(JOURNAL_LUA, (__package__, "fleet.lua"))
_LOOSE_AT_ONCE = 64  # few, so that the first streams go on while the rest are being queued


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


def batched(call: Callable[[Sequence[Question]], Awaitable[Sequence[Answer]]]) -> Batcher[Question, Answer]:
    return Batcher(call, JournalError("the connection to Redis has been closed"), most=AT_ONCE)
