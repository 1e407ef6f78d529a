"""Keep a journal up to date: one write a tick for all streams."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import anyio
from anyio.abc import TaskGroup

from ..chunks import Chunk, join_adjacent
from ..status import Status
from ..tasks import Signal
from .journal import Claim, Entry, Journal
from .stream import Stream
from .tick import Tick

# A stream that stopped with no ending to store was handed over, and is still to do.
_UNFINISHED = {status: Status.PENDING if status.finished else status for status in Status}


class Recorder:
    def __init__(self, journal: Journal, tasks: TaskGroup, on_lost: Callable[[Stream], None]) -> None:
        self.tick: Tick[Stream] = Tick(self._write)
        self._journal = journal
        self._tasks = tasks
        self._on_lost = on_lost
        self._one_call = anyio.Lock(fast_acquire=True)
        self._claims: dict[str, tuple[Claim, list[Entry | None]]] = {}
        self._claimed = Signal()
        self._memos: dict[Stream, dict[str, Any]] = {}
        self._endings: dict[Stream, tuple[Status, Callable[[], None]]] = {}
        self._leaving: dict[str, int] = {}  # by id, the write that holds the last of a run that was stopped
        self._failed = False
        self._writes_begun = 0
        self._writes_done = 0
        self._written = Signal()

    async def claim(self, claim: Claim) -> Entry | None:
        """Streams that start together share one call, made by a task that none of them can cancel."""
        while claim.id in self._leaving:  # or the old run's text would land in the new one
            await self._written.wait()
        await (
            anyio.lowlevel.checkpoint_if_cancelled()
        )  # a stopped run must not displace its successor's claim
        if not self._claims:
            self._tasks.start_soon(self._claim_for_all)
        answer: list[Entry | None] = []
        self._claims[claim.id] = (claim, answer)
        while not answer:  # none comes from a journal that has failed, and that ends the queue
            await self._claimed.wait()
        return answer[0]

    async def _claim_for_all(self) -> None:
        await anyio.lowlevel.checkpoint()  # let them gather
        async with self._one_call:
            claims, self._claims = self._claims.values(), {}
            with self._first_failure_only():
                found = await self._journal.claim([claim for claim, _ in claims])
                for (_, answer), entry in zip(claims, found, strict=True):
                    answer.append(entry)
        self._claimed.notify()

    @contextmanager
    def _first_failure_only(self) -> Iterator[None]:
        """A full disk fails claims and writes alike, but should leave the block as one error."""
        try:
            yield
        except Exception:
            if not self._failed:
                self._failed = True
                raise

    def listen(self, stream: Stream, chunks: list[Chunk]) -> None:
        if stream._recorded and not stream._ending:
            self.tick.add(stream, chunks)

    def leave(self, stream: Stream) -> None:
        """Take no more of the stream's changes. Those that were taken are still written."""
        stream._recorded = False
        if (last := self._writes_begun + self.tick.holds(stream)) > self._writes_done:
            self._leaving[stream.id] = max(last, self._leaving.get(stream.id, 0))

    def forget(self, stream: Stream) -> None:
        """Drop all of the stream that is not yet written."""
        self.tick.discard(stream)
        self._memos.pop(stream, None)
        self._endings.pop(stream, None)

    def remember(self, stream: Stream, key: str, value: Any) -> None:
        self._memos.setdefault(stream, {})[key] = value
        self.tick.add(stream, [])

    def end(self, stream: Stream, status: Status, chunks: list[Chunk], report: Callable[[], None]) -> None:
        """Store the end of a stream, and only then `report` it."""
        self._endings[stream] = (status, report)
        self.tick.add(stream, chunks)
        self.tick.hurry()

    async def persist(self, stream: Stream) -> None:
        needed = self._writes_begun + 1
        self.tick.add(stream, [])
        self.tick.hurry()
        while self._writes_done < needed:
            await self._written.wait()

    async def _write(self, changes: dict[Stream, list[Chunk]]) -> None:
        if self._writes_done < self._writes_begun:  # one has failed, and what follows it would leave a gap
            return
        self._writes_begun += 1
        memos, self._memos = self._memos, {}
        endings = dict(self._endings)
        entries = [
            Entry(
                stream.id,
                chunks if len(chunks) < 2 else join_adjacent(chunks),
                endings[stream][0] if stream in endings else _UNFINISHED[stream.status],
                stream.attempts,
                stream.state.text_deltas,
                memos.get(stream),
            )
            for stream, chunks in changes.items()
        ]
        lost = None
        async with self._one_call:
            with self._first_failure_only():
                lost = set(await self._journal.write(entries))
        if lost is None:
            return
        for stream in changes if lost else ():
            if stream.id in lost:
                self.forget(stream)
                self._on_lost(stream)
        for stream, (_, report) in endings.items():
            if self._endings.pop(stream, None):
                report()
        self._writes_done += 1
        coming = self.tick.waiting  # `forget` may have dropped all that the next write was to hold
        self._leaving = {
            id: last for id, last in self._leaving.items() if coming and last > self._writes_done
        }
        self._written.notify()
