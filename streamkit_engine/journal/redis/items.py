"""The text forms that journal.lua stores, and what readers make of them."""

from typing import Any

from msgspec.structs import force_setattr, replace

from ...queue.journal import Entry
from ..codec import decode, decode_entries, decode_snapshot, encode
from ..folding import Snapshot, fold, pending
from ..store import Batch


def to_item(cursor: int, entry: Entry) -> str:
    fields = ("", entry.chunks, entry.status, entry.attempts, entry.text_deltas, entry.memo)
    return f"{cursor} {encode(fields).decode()}"


def from_items(id: str, items: str) -> list[tuple[int, Entry]]:
    if not items:
        return []
    parts = [item.partition(" ") for item in items.split("\n")]
    entries = decode_entries(f"[{','.join([part[2] for part in parts])}]".encode())
    for entry in entries:
        force_setattr(entry, "id", id)
    return [(int(part[0]), entry) for part, entry in zip(parts, entries, strict=True)]


def to_told(key: str, value: Any) -> tuple[str, str]:
    """A JSON object's member, in two halves. No value holds a line break, so a search finds only keys."""
    return f"\n{encode(key).decode()}:", f"{encode(value).decode()},"


def told_values(told: str) -> dict[str, Any]:
    values: dict[str, Any] = decode(f"{{{told[:-1]}}}".encode())
    return values


def to_snapshot(id: str, snapshot: str, items: str, told: str) -> Snapshot:
    folded = _fold(_base(id, snapshot), from_items(id, items))
    if not told:
        return folded
    return replace(folded, entry=replace(folded.entry, memo=(folded.entry.memo or {}) | told_values(told)))


def following(id: str, after: int, snapshot: str, items: str) -> tuple[Batch, bool]:
    """What takes a reader from the cursor `after` to the present, and whether the stream has finished."""
    base, batch = _base(id, snapshot), from_items(id, items)
    finished = (batch[-1][1] if batch else base.entry).status.finished
    if after == base.cursor or any(cursor == after for cursor, _ in batch):
        later = [pair for pair in batch if pair[0] > after]
        # A new reader has no use for an error that the stream has since got over.
        if after or not any(entry.status.finished for _, entry in later[:-1]):
            return later, finished
    return _fold(base, batch).catch_up(after), finished


def _base(id: str, snapshot: str) -> Snapshot:
    if not snapshot:
        return Snapshot(pending(id))
    cursor, _, data = snapshot.partition(" ")
    return replace(decode_snapshot(data.encode()), cursor=int(cursor))


def _fold(base: Snapshot, batch: Batch) -> Snapshot:
    later = [pair for pair in batch if pair[0] > base.cursor]
    return fold(base, later) if later else base
