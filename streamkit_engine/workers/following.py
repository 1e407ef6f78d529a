"""Readers of a Redis journal. All in a process share one subscription, and read Redis only to catch up.

Each piece of news names the cursor before it, so a reader can tell when it has missed any.
"""

import math
from collections import deque
from contextlib import suppress
from typing import Self
from weakref import WeakValueDictionary

import anyio
import msgspec

from ..errors import JournalError
from ..journal.redis.items import Batch, from_items
from ..journal.redis.journal import RedisJournal
from ..journal.redis.link import FAILURES, ask, hang_up
from ..queue.journal import Entry
from ..tasks import Signal
from .fleet import Batcher

_RECENT = 32
_QUIET = 2.0  # seconds without news, after which the connection is tested
_RESTORED_WITHIN = 5.0


class _Feed(Signal):
    """The latest news of one stream, for as long as anybody follows it."""

    def __init__(self) -> None:
        super().__init__()
        self.recent: deque[tuple[int, tuple[int, Entry]]] = deque(maxlen=_RECENT)
        self.count = 0


class News:
    def __init__(self, journal: RedisJournal) -> None:
        self.reads = Batcher(journal.read_many)
        self.subscriptions = 0
        """News may have been missed whenever this has changed."""
        self._link = journal.link
        self._feeds: WeakValueDictionary[str, _Feed] = WeakValueDictionary()
        self._wanted = Signal()

    def follow(self, id: str, after: int) -> "_Follower":
        self._wanted.notify()
        return _Follower(self, self._feeds.setdefault(id, _Feed()), id, after)

    async def listen(self) -> None:
        while True:
            while not self._feeds:
                await self._wanted.wait()
            with suppress(*FAILURES):
                await self._subscribe()
                continue
            self._start_over()  # so that readers learn of an outage that lasts
            await anyio.sleep(0.2)

    async def _subscribe(self) -> None:
        connection = self._link.connection()
        try:
            await ask(connection, "SUBSCRIBE", self._link.channel)
            self._start_over()
            while self._feeds:
                message = await connection.read_response(timeout=_QUIET) or await ask(connection, "PING")
                if message[0] == b"message":
                    self._spread(message[2])
        finally:
            await hang_up(connection)

    def _start_over(self) -> None:
        self.subscriptions += 1
        for feed in list(self._feeds.values()):
            feed.recent.clear()
            feed.notify()

    def _spread(self, packed: bytes) -> None:
        news, find = msgspec.msgpack.decode(packed), self._feeds.get
        for id, before, item in zip(news[::5], news[3::5], news[4::5], strict=True):
            if feed := find(id):
                feed.recent.append((before, from_items(id, item)[0]))
                feed.count += 1
                feed.notify()


class _Follower:
    """Not a generator, which a timeout would end."""

    def __init__(self, news: News, feed: _Feed, id: str, after: int) -> None:
        self._news, self._feed, self._id, self._after = news, feed, id, after
        self._subscription = -1
        self._seen = 0
        self._finished = False
        self._lost_at = math.inf

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        feed = self._feed
        while not self._finished:
            in_step = self._subscription == self._news.subscriptions
            if in_step and self._seen == feed.count:
                await feed.wait()
                continue
            batch = self._from_news() if in_step else None
            if batch is None:
                batch = await self._from_store()
            if batch:
                self._after, self._finished = batch[-1][0], batch[-1][1].status.finished
                return batch
        raise StopAsyncIteration

    def _from_news(self) -> Batch | None:
        feed, batch, cursor = self._feed, [], self._after
        unseen = feed.count - self._seen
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
        subscription, seen = self._news.subscriptions, self._feed.count
        found = await self._news.reads.ask((self._id, self._after))
        if found is None and self._subscription >= 0:
            # Redis has come back without it. If it was running, its worker is about to put it back.
            self._lost_at = min(self._lost_at, anyio.current_time())
            if anyio.current_time() > self._lost_at + _RESTORED_WITHIN:
                raise JournalError(f"Redis no longer holds the stream {self._id!r}")
            await anyio.sleep(0.2)
            return []
        self._subscription, self._seen, self._lost_at = subscription, seen, math.inf
        batch, self._finished = found or ([], True)
        return batch
