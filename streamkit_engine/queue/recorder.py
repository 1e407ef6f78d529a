"""Keep a journal up to date: one write a tick for all streams.

- The journal gets one call at a time, and writes go in order. After one has failed no other is made, since it
  would leave a gap.
- A stream's end is stored before it is reported.
- A claim waits until the last write of any earlier run with the same id is stored.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Generic

import anyio
import msgspec

from ..chunks import Chunk, join_adjacent
from ..resume.memo import Memo
from ..runtime.batcher import Batcher
from ..runtime.tasks import Signal
from ..state import Status
from .journal import Claim, Entry, Journal
from .stream import S
from .tick import Tick

# A stream that stopped with no ending to store was handed over, and is still to do.
_UNFINISHED = {status: Status.PENDING if status.finished else status for status in Status}


class _Closed(Exception):
    """The queue is ending, so a claim gets no answer."""


class Recorder(Generic[S]):
    """`on_lost` is called for a stream whose write was refused, because another process now owns it."""

    def __init__(self, journal: Journal, on_lost: Callable[[S], None]) -> None:
        self.tick: Tick[S] = Tick(self._write)
        self.claims = Batcher(self._claim_for_all, _Closed())
        self._journal = journal
        self._on_lost = on_lost
        self._one_call = anyio.Lock(fast_acquire=True)
        self._memos: dict[S, Memo] = {}
        self._endings: dict[S, tuple[Status, Callable[[], None]]] = {}
        self._leaving: dict[str, int] = {}  # by id, the write that holds the last of a run that was stopped
        self._failed = False
        self._writes_begun = 0
        self._writes_done = 0
        self._written = Signal()

    async def claim(self, claim: Claim) -> Entry | None:
        """Streams that start together share one call."""
        while claim.id in self._leaving:  # or the old run's text would land in the new one
            await self._written.wait()
        with self._first_failure_only(), suppress(_Closed):
            return await self.claims.ask(claim, claim.id)
        await anyio.sleep_forever()  # the queue is ending, and will stop this stream
        return None

    async def _claim_for_all(self, claims: Sequence[Claim]) -> Sequence[Entry | None]:
        async with self._one_call:
            return await self._journal.claim(claims)

    @contextmanager
    def _first_failure_only(self) -> Iterator[None]:
        """A full disk fails claims and writes alike, but should leave the block as one error."""
        try:
            yield
        except Exception:
            if not self._failed:
                self._failed = True
                raise

    def leave(self, stream: S) -> None:
        """No more of the stream's changes will come. Those that were taken are still written."""
        if (last := self._writes_begun + self.tick.holds(stream)) > self._writes_done:
            self._leaving[stream.id] = max(last, self._leaving.get(stream.id, 0))

    def forget(self, stream: S) -> None:
        """Drop all of the stream that is not yet written."""
        self.tick.discard(stream)
        self._memos.pop(stream, None)
        self._endings.pop(stream, None)

    def remember(self, stream: S, key: str, value: Any) -> None:
        self._memos.setdefault(stream, {})[key] = (
            msgspec.to_builtins(value) if isinstance(value, msgspec.Struct) else value
        )
        self.tick.add(stream, [])

    def end(self, stream: S, status: Status, chunks: list[Chunk], report: Callable[[], None]) -> None:
        """Store the end of a stream, and only then `report` it."""
        self._endings[stream] = (status, report)
        self.tick.add(stream, chunks)
        self.tick.hurry()

    async def persist(self, stream: S) -> None:
        needed = self._writes_begun + 1
        self.tick.add(stream, [])
        self.tick.hurry()
        while self._writes_done < needed:
            await self._written.wait()

    async def _write(self, changes: dict[S, list[Chunk]]) -> None:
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
