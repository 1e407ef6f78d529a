"""What workers write, as it happens. All readers in a process share one subscription to Redis."""

from contextlib import suppress
from weakref import WeakValueDictionary

import anyio
import msgspec

from ..journal.redis.items import from_items
from ..journal.redis.journal import RedisJournal
from ..journal.redis.link import FAILURES, ask, hang_up
from ..journal.store import Batch
from ..runtime.tasks import Signal
from .fleet import batched
from .following import Feed, Follower

_QUIET = 2.0  # seconds without news, after which the connection is tested


class News:
    def __init__(self, journal: RedisJournal) -> None:
        self.reads = batched(journal.read_many)
        self._link = journal.link
        self._feeds: WeakValueDictionary[str, Feed] = WeakValueDictionary()
        self._wanted = Signal()

    def follow(self, id: str, after: int) -> Follower:
        self._wanted.notify()
        return Follower(self._feeds.setdefault(id, Feed()), id, after, self._read)

    async def _read(self, id: str, after: int) -> tuple[Batch, bool] | None:
        return await self.reads.ask((id, after))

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
        """News may have been missed."""
        for feed in list(self._feeds.values()):
            feed.changed()

    def _spread(self, packed: bytes) -> None:
        news, find = msgspec.msgpack.decode(packed), self._feeds.get
        for id, before, item in zip(news[::5], news[3::5], news[4::5], strict=True):
            if feed := find(id):
                feed.add(before, from_items(id, item)[0])
