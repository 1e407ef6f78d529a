"""A stream as server-sent events, each with an id that a reader can come back with, to any server.

A server remembers nothing of its readers, so an id says all that its reader holds:

    CURSOR                  every journal entry up to this one
    BASE.COUNT.CRC.CURSOR   the first COUNT chunks that follow BASE; CURSOR only keeps ids unique
    usage, end              all the content, and these closing events

A reader who comes with an id is sent:

    none                    the state so far, joined
    CURSOR                  what the store says follows it, which begins with a rewind if that was folded away
    BASE.COUNT...           the rest of those chunks, if the checksum shows that the same ones still follow
    usage                   the end, if the stream is still finished
    end                     a 204, if the stream is still finished
    any other of our forms  a rewind to nothing, and the state so far

The invariants:

1. Applying the events in order, over any number of connections, gives the stored state. A reader may be cut
   after any event, which is why each chunk of an entry has an id of its own.
2. Only what is stored is sent, so a crash takes back nothing that a rewind does not.
3. Usage adds up and no rewind takes it back, so it is sent only at the end, as a total.
4. The last event is `done` or `error`, and comes from the stored end. A body that stops without one, as when
   the store is away, means "come back".
5. Nothing is queued for a reader. A slow one falls behind alone, and catches up from the store.
"""

import re
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from zlib import crc32

from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ..chunks import Chunk, Done, Error, Rewind, Usage
from ..errors import JournalError
from ..journal.codec import encode
from ..journal.store import Record
from ..state import Status, StreamState
from ..workers.service import Service
from .wire import PRIVATE, EventStream

_WHOLE, _REWOUND = "whole", "rewound"  # the bases that stand for the folded state, not for a cursor
_EVENT_ID = re.compile(r"|usage|end|\d{1,30}|(whole|rewound|\d{1,30})\.\d{1,9}\.[0-9a-f]{8}\.\d+", re.ASCII)
_CLOSING = (Usage, Done, Error)


def event_stream(service: Service, record: Record, last_id: str, keep_alive: float) -> Response:
    if not _EVENT_ID.fullmatch(last_id):
        raise HTTPException(400, "Last-Event-ID is not the id of one of this server's events")
    if last_id == "end" and record.entry.status.finished:
        return Response(status_code=204, headers=PRIVATE)  # which tells EventSource to stop
    return EventStream(_opened(_events(service, record, last_id), resumed=bool(last_id)), keep_alive)


def ending(record: Record | None) -> Done | Error:
    """How a stream that has nothing more to say ended. Asking again would not change it."""
    if record is None:
        return Error("the stream is no longer stored", "JournalError", retryable=False)
    state = StreamState(record.entry.chunks)
    if record.entry.status is Status.DONE and state.done:
        return state.done
    if record.entry.status is Status.ABORTED:
        return Error("the stream was aborted", "Aborted", retryable=False)
    return replace(state.error or Error("the stream failed"), retryable=False, retry_after=None)


async def _opened(pieces: AsyncGenerator[bytes, None], *, resumed: bool) -> AsyncGenerator[bytes, None]:
    async with aclosing(pieces):
        yield b"retry: 1000\n\n"
        async for piece in pieces:
            # A client that gets the stream's first event again, as when a word repeats, may suspect a
            # replay; `SSEClient` would start over. A space after the JSON tells the two apart.
            yield piece.replace(b"\n\n", b" \n\n", 1) if resumed else piece
            resumed = False


async def _events(service: Service, record: Record, last_id: str) -> AsyncGenerator[bytes, None]:
    id = record.entry.id
    # With the store out of reach the body ends early, and the reader comes back.
    with suppress(JournalError):
        missed, cursor = await _catch_up(service, record, last_id)
        if missed:
            yield missed
        last: Record | None = record
        if not (record.entry.status.finished and cursor == record.cursor):
            del record, missed, last  # or each reader would keep a copy of the request and the text
            async for batch in service.follow(id, cursor):
                events = []
                for next_cursor, entry in batch:
                    events.append(_frame(_content(entry.chunks), cursor, next_cursor))
                    cursor = next_cursor
                if piece := b"".join(events):
                    yield piece
            last = await service.store.get(id)
            if last and not last.entry.status.finished:
                return  # it has been started afresh meanwhile
        yield _closing(last, with_usage=last_id != "usage")


async def _catch_up(service: Service, record: Record, last_id: str) -> tuple[bytes, int]:
    """The events that bring a reader to the end of an entry, and that entry's cursor."""
    if last_id == "usage" and record.entry.status.finished:
        return b"", record.cursor
    if last_id.isdigit() and int(last_id) <= record.cursor:
        return b"", int(last_id)
    whole = _content(record.entry.chunks)
    rewound = [encode(Rewind("")), *whole]
    if not last_id:
        return _frame(whole, _WHOLE, record.cursor), record.cursor
    if "." in last_id:
        base, count, checksum, _ = last_id.split(".")
        chunks, cursor = {_WHOLE: whole, _REWOUND: rewound}.get(base, []), record.cursor
        if base.isdigit() and (entries := await service.store.read(record.entry.id, int(base))):
            chunks, cursor = _content(entries[0][1].chunks), entries[0][0]
        if 0 < int(count) < len(chunks) and crc32(b"".join(chunks[: int(count)])) == int(checksum, 16):
            return _frame(chunks, base, cursor, skip=int(count)), cursor
    return _frame(rewound, _REWOUND, record.cursor), record.cursor


def _content(chunks: Iterable[Chunk]) -> list[bytes]:
    return [encode(chunk) for chunk in chunks if type(chunk) not in _CLOSING]


def _frame(chunks: list[bytes], base: int | str, cursor: int, skip: int = 0) -> bytes:
    events, checksum = [], 0
    for count, chunk in enumerate(chunks[:-1], 1):
        checksum = crc32(chunk, checksum)
        events.append(f"id: {base}.{count}.{checksum:08x}.{cursor}\n".encode() + b"data: %b\n\n" % chunk)
    if chunks:
        events.append(b"id: %d\ndata: %b\n\n" % (cursor, chunks[-1]))
    return b"".join(events[skip:])


def _closing(record: Record | None, *, with_usage: bool) -> bytes:
    end = b"id: end\ndata: %b\n\n" % encode(ending(record))
    if with_usage and record and (usage := StreamState(record.entry.chunks).usage) != Usage():
        return b"id: usage\ndata: %b\n\n%b" % (encode(usage), end)
    return end
