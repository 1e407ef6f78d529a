"""Keep a journal up to date: one write a tick for all streams."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import anyio

from ..chunks import Chunk, join_adjacent
from ..status import Status
from ..tasks import Signal
from .journal import Claim, Entry, Journal
from .stream import Stream
from .tick import Tick

# A stream that stopped with no ending to store was handed over, and is still to do.
_UNFINISHED = {status: Status.PENDING if status.finished else status for status in Status}


class Recorder:
    def __init__(self, journal: Journal, on_lost: Callable[[Stream], None]) -> None:
        self.tick: Tick[Stream] = Tick(self._write)
        self._journal = journal
        self._on_lost = on_lost
        self._one_call = anyio.Lock(fast_acquire=True)
        self._claims: list[tuple[Claim, list[Entry | None]]] = []
        self._claimed = Signal()
        self._memos: dict[Stream, dict[str, Any]] = {}
        self._endings: dict[Stream, tuple[Status, Callable[[], None]]] = {}
        self._leaving: dict[str, int] = {}  # by id, the write that holds the last of a run that was stopped
        self._failed = False
        self._writes_begun = 0
        self._writes_done = 0
        self._written = Signal()

    async def claim(self, claim: Claim) -> Entry | None:
        """The first to come asks for all who have come by the time that it gets the journal."""
        while claim.id in self._leaving:  # or the old run's text would land in the new one
            await self._written.wait()
        answer: list[Entry | None] = []
        self._claims.append((claim, answer))
        with anyio.CancelScope(shield=True):  # others depend on this call
            # The others stay off the lock, or a write would wait a round of the loop for each of them.
            await (self._claim_for_all() if len(self._claims) == 1 else self._claimed.wait())
        if not answer:  # the journal has failed, which ends the queue: this stream must not start
            await anyio.sleep_forever()
        return answer[0]

    async def _claim_for_all(self) -> None:
        self._claimed = claimed = Signal()
        try:
            await anyio.lowlevel.checkpoint()  # let the streams that start together gather
            async with self._one_call:
                claims, self._claims = self._claims, []
                with self._first_failure_only():
                    found = await self._journal.claim([claim for claim, _ in claims])
                    for (_, waiting), entry in zip(claims, found, strict=True):
                        waiting.append(entry)
        finally:
            claimed.notify()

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
        endings, self._endings = self._endings, {}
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
                endings.pop(stream, None)
                self._on_lost(stream)
        for _, report in endings.values():
            report()
        self._writes_done += 1
        self._leaving = {id: last for id, last in self._leaving.items() if last > self._writes_done}
        self._written.notify()
