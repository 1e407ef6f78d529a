"""Follow a stream as it is stored: from the news while a reader keeps up, and from the store otherwise.

Each piece of news names the cursor before it, so a reader can tell when it has missed any.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Self

import anyio

from ..errors import JournalError
from ..journal.store import Batch
from ..queue.journal import Entry
from ..runtime.tasks import Signal

_RECENT = 32
_RESTORED_WITHIN = 5.0

Read = Callable[[str, int], Awaitable[tuple[Batch, bool] | None]]
"""For an id and a cursor: what follows, and whether the stream has finished. None if it is unknown."""


class Feed(Signal):
    """The latest news of one stream, for as long as anybody follows it."""

    def __init__(self) -> None:
        super().__init__()
        self.recent: deque[tuple[int, tuple[int, Entry]]] = deque(maxlen=_RECENT)
        self.count = 0

    def add(self, before: int, stored: tuple[int, Entry]) -> None:
        self.recent.append((before, stored))
        self.count += 1
        self.notify()

    def changed(self) -> None:
        """Send the readers to the store."""
        self.recent.clear()
        self.count += 1
        self.notify()


class Follower:
    """Not a generator, which a timeout would end."""

    def __init__(self, feed: Feed, id: str, after: int, read: Read) -> None:
        self._feed, self._id, self._after, self._read = feed, id, after, read
        self._seen: int | None = None  # the feed's count when we last caught up
        self._finished = False
        self._lost_at = math.inf

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        feed = self._feed
        while not self._finished:
            if self._seen == feed.count:
                await feed.wait()
                continue
            batch = None if self._seen is None else self._from_news(feed.count - self._seen)
            if batch is None:
                batch = await self._from_store()
            if batch:
                self._after, self._finished = batch[-1][0], batch[-1][1].status.finished
                return batch
        raise StopAsyncIteration

    def _from_news(self, unseen: int) -> Batch | None:
        feed, batch, cursor = self._feed, [], self._after
        if unseen > len(feed.recent):
            return None
        for at in range(-unseen, 0):
            before, pair = feed.recent[at]
            if before == cursor:
                batch.append(pair)
                cursor = pair[0]
            elif pair[0] > cursor:
                return None
        self._seen = feed.count
        return batch

    async def _from_store(self) -> Batch:
        seen = self._feed.count
        found = await self._read(self._id, self._after)
        if found is None and self._seen is not None:
            # Redis has come back without it. If it was running, its worker is about to put it back.
            self._lost_at = min(self._lost_at, anyio.current_time())
            if anyio.current_time() > self._lost_at + _RESTORED_WITHIN:
                raise JournalError(f"Redis no longer holds the stream {self._id!r}")
            await anyio.sleep(0.2)
            return []
        self._seen, self._lost_at = seen, math.inf
        batch, self._finished = found or ([], True)
        return batch
