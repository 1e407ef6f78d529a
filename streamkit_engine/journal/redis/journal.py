"""`RedisJournal`: one fenced call a tick, from any number of processes."""

import math
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from logging import WARNING
from typing import Any, Self

import anyio

from ...errors import ConfigError, JournalError
from ...queue.journal import Claim, Entry
from ...runtime.log import log
from ...state import Status
from ..codec import decode, encode, fingerprint
from ..folding import Fold, Snapshot
from ..store import Batch, Record, Summary
from .items import following, to_item, to_snapshot
from .link import Link, Script

JOURNAL_LUA = (__package__, "journal.lua")
RETENTION = 7 * 86400.0
_SCRIPT = Script(JOURNAL_LUA)
_STALE_ANSWER = 1.0
_SEARCHED_AT_ONCE = 1000  # ids, so that a search does not hold Redis up


class _Tenure(Fold):
    """A stream that we may write to, kept whole in case Redis comes back without it."""

    __slots__ = ("epoch", "fingerprint", "length", "ours_at", "request")

    def __init__(self, snapshot: Snapshot, request: str, place: list[Any]) -> None:
        super().__init__(snapshot)
        self.request = request
        self.move_to(place)

    def move_to(self, place: list[Any]) -> None:
        self.epoch: str = str(place[0])
        self.length, self.cursor, self.fingerprint = place[1:]
        self.ours_at: int = place[0]
        """When Redis last said that it was ours, in microseconds of Redis's clock."""


class RedisJournal(anyio.AsyncContextManagerMixin):
    """A `Store` on Redis or Valkey, for asyncio. Whoever claimed a stream last is its only writer.

    A finished stream is kept for `retention` seconds. While Redis is away a call waits, and after
    `max_wait` seconds raises `JournalError`. So does a write while Redis is full.
    """

    def __init__(self, url: str, *, retention: float = RETENTION, max_wait: float = 120) -> None:
        if not 0 < retention < 10**9:
            raise ConfigError(f"retention is in seconds, above 0 and below 30 years; got {retention}")
        self.link = Link(url, max_wait)
        self.retention_ms = math.ceil(retention * 1000)
        self.worker = ""
        """The worker that this journal writes for, if any."""
        self._tenures: dict[str, _Tenure] = {}
        self._one_write = anyio.Lock(fast_acquire=True)

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        try:
            found, ours = await self.link.call(_SCRIPT, "open", patient=False)
            if found != ours:
                raise JournalError(
                    f"Redis at {self.link.address} holds a journal of version {found}, and this streamkit "
                    f"reads version {ours}: use the same release everywhere, or another database"
                )
            yield self
        finally:
            self._tenures.clear()
            await self.link.close()

    async def _for_each(self, op: str, members: Sequence[Any], *more: Any) -> list[Any]:
        return await self.link.call_for_each(_SCRIPT, op, members, *more)

    async def claim(self, claims: Sequence[Claim]) -> Sequence[Entry | None]:
        """Become the only writer of these streams. Returns what is stored of each, or None if it is new."""
        asked = [(c.id, encode(c.request).decode(), fingerprint(c.request), c.fresh) for c in claims]
        answers: list[Entry | None] = []
        for claim, (afresh, stored, place) in zip(claims, await self._for_each("claim", asked), strict=True):
            entry = self.hold(claim.id, stored, place).entry
            answers.append(None if afresh else entry)
        return answers

    def hold(self, id: str, stored: list[str], place: list[Any]) -> Record:
        """Become the writer of a stream that a script has just fenced for us."""
        snapshot = to_snapshot(id, *stored[1:])
        if snapshot.entry.status is not Status.DONE:
            self._tenures[id] = _Tenure(snapshot, stored[0], place)
        return _record(stored[0], snapshot)

    def let_go(self, id: str) -> None:
        """Forget a stream that we will write no more."""
        self._tenures.pop(id, None)

    def still_ours(self, ids: Iterable[str], now: int) -> None:
        """Note that Redis took these streams to be ours at `now`, in microseconds of its clock."""
        for id in ids:
            if tenure := self._tenures.get(id):
                tenure.ours_at = now

    async def write(self, entries: Sequence[Entry]) -> dict[str, Status]:
        """Returns the ids that were refused, each with the status that the stream has without us."""
        async with self._one_write:
            return await self._write(entries)

    async def confirm(self, ids: Sequence[str]) -> dict[str, Status]:
        """A write that changes nothing, for streams that have had nothing to say."""
        async with self._one_write:
            lasts = [self._tenures[id].last for id in ids if id in self._tenures]
            return await self._write([Entry(e.id, [], e.status, e.attempts, e.text_deltas) for e in lasts])

    async def _write(self, entries: Sequence[Entry]) -> dict[str, Status]:
        refused: dict[str, Status] = {}
        writes: list[Any] = []
        changes: list[list[Any]] = []
        finished = []
        for entry in entries:
            id = entry.id
            if (tenure := self._tenures.get(id)) is None:
                refused[id] = Status.PENDING
                continue
            before, last = tenure.cursor, tenure.last
            cursor = max(before, int(tenure.epoch)) + 1
            item = to_item(cursor, entry)
            # Counted before it is sent: if it never arrives, the next write finds Redis behind.
            tenure.add(cursor, entry)
            tenure.length += 1
            writes += (id, tenure.epoch, tenure.length, before, item)
            # A stream that was reopened may end just as it did before.
            if entry.status is not last.status or entry.attempts != last.attempts or entry.status.finished:
                changes.append([id, entry.status, entry.attempts])
                if entry.status.finished:
                    changes[-1].append(f"{cursor} {encode(tenure.snapshot()).decode()}")
                    finished.append(id)
        failures = await self._send(writes, changes) if writes else {}
        refused |= {id: Status(why) for id, why in failures.items() if why != "behind"}
        if behind := [id for id, why in failures.items() if why == "behind" and id in self._tenures]:
            refused |= dict.fromkeys(await self._restore(behind), Status.PENDING)
        for id in (*refused, *finished):
            self.let_go(id)
        return refused

    async def _send(self, writes: list[Any], changes: list[list[Any]]) -> dict[str, str]:
        """Returns the writes that failed, each with "behind" or the stream's status."""
        for _ in range(3):
            began = anyio.current_time()
            now, found = await self.link.call(_SCRIPT, "write", writes, changes, self.retention_ms)
            # An answer that lay waiting while this process was frozen no longer says that we own a stream.
            if anyio.current_time() - began < _STALE_ANSWER:
                break
        failures = {id: self._why_gone(id, now) if why == "gone" else why for id, why in found}
        self.still_ours((id for id in writes[::5] if id not in failures), now)
        return failures

    def _why_gone(self, id: str, now: int) -> str:
        """Redis has lost it, unless there was time for another to finish it and for that to expire."""
        tenure = self._tenures.get(id)
        return "behind" if tenure and now - tenure.ours_at < self.retention_ms * 1000 else Status.PENDING

    async def _restore(self, ids: list[str]) -> list[str]:
        """Returns those that another process has taken in the meantime."""
        log(WARNING, "redis.lost_data", streams=len(ids))
        tenures = [self._tenures[id] for id in ids]
        saved = [
            [
                *(tenure.last.id, int(tenure.epoch), tenure.request, tenure.fingerprint),
                *(tenure.last.status, tenure.last.attempts, tenure.last.text_deltas),
                encode(tenure.snapshot()).decode(),
            ]
            for tenure in tenures
        ]
        places = await self._for_each("restore", saved, self.worker, self.retention_ms)
        for tenure, place in zip(tenures, places, strict=True):
            if place:
                tenure.move_to(place)
        return [id for id, place in zip(ids, places, strict=True) if not place]

    async def get(self, id: str) -> Record | None:
        """All that is stored of a stream, or None if the id is unknown or has expired."""
        return (await self.get_many([id]))[0]

    async def get_many(self, ids: Sequence[str]) -> Sequence[Record | None]:
        """`get` for each id, in few calls."""
        found = zip(ids, await self._for_each("get", ids), strict=True)
        return [_record(each[0], to_snapshot(id, *each[1:])) if each else None for id, each in found]

    async def read(self, id: str, after: int = 0) -> Batch:
        """The entries that follow the cursor `after`, each with its own."""
        [found] = await self.read_many([(id, after)])
        return found[0] if found else []

    async def read_many(self, wanted: Sequence[tuple[str, int]]) -> Sequence[tuple[Batch, bool] | None]:
        """For each id and cursor: what `read` gives and whether the stream has finished; None if unknown."""
        # Lua's numbers are doubles. No cursor of ours is too large for one.
        found = await self._for_each("read", [(id, min(max(after, 0), 2**53)) for id, after in wanted])
        return [following(*pair, *each) if each else None for pair, each in zip(wanted, found, strict=True)]

    async def label(self, name: str, id: str) -> None:
        """Make `name` stand for a stored stream, in place of any other, for as long as that is kept."""
        await self.link.call(_SCRIPT, "label", name, id)

    async def labelled(self, name: str) -> str | None:
        """The id that `name` stands for."""
        return await self.link.call(_SCRIPT, "labelled", name) or None

    async def counts(self) -> dict[Status, int]:
        """How many streams have each status."""
        return {Status(status): count for status, count in await self._after_pruning("counts")}

    async def _after_pruning(self, op: str, *args: Any) -> Any:
        found = False
        while found is False:
            found = await self.link.call(_SCRIPT, op, *args)
        return found

    async def list(
        self,
        *,
        status: Status | None = None,
        after: str | None = None,
        limit: int = 100,
        newest_first: bool = False,
        containing: str | None = None,
    ) -> Sequence[Summary]:
        """One page of streams, in order of arrival or the reverse.

        `after` is the last id of the page before. `containing` keeps the ids that hold this exact text.
        """
        page: list[Summary] = []
        position = after is not None and after
        at_once = _SEARCHED_AT_ONCE if containing else limit
        while len(page) < limit:
            found, position = await self._after_pruning(
                "list", status or "all", position, at_once, newest_first, containing or ""
            )
            page += [Summary(id, Status(status), int(attempts)) for id, status, attempts in found]
            if position is False:
                break
        return page[:limit]


def _record(request: str, snapshot: Snapshot) -> Record:
    return Record(decode(request.encode()), snapshot.entry, snapshot.cursor)
