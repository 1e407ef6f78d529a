"""What a `StreamQueue` needs from a journal. The stores are in `streamkit_engine.journal`."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

import msgspec

from ..chunks import Chunk
from ..state import Status


class Claim(msgspec.Struct, frozen=True):
    """A stream is about to run."""

    id: str
    request: Any
    """What is asked, as plain JSON data; never a key. None for a source that does not say."""
    fresh: bool = False
    """Discard what is stored under this id, even for the same request."""


class Entry(msgspec.Struct, frozen=True, array_like=True):
    """What changed in one stream since its last entry. Entries fold into one of the same shape."""

    id: str
    chunks: list[Chunk]
    status: Status
    attempts: int
    text_deltas: int
    """`StreamState.text_deltas` after these chunks."""
    memo: dict[str, Any] | None = None
    """The source's own notes (a resume cursor, tool state) that changed. A later value replaces a key's."""


class Journal(Protocol):
    """A durable record of streams. The queue makes one call at a time; none may block the event loop."""

    async def claim(self, claims: Sequence[Claim]) -> Sequence[Entry | None]:
        """For each claim, all that is stored folded into one entry, or None if the stream starts afresh.

        A stream starts afresh if it is new, if its request has changed, or if the claim is `fresh`.
        """
        ...

    async def write(self, entries: Sequence[Entry]) -> Collection[str]:
        """Store the entries atomically. Return the ids refused because another process now owns them."""
        ...
