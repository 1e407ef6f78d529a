"""The short way for a token.

Nearly every read holds only more deltas of the text in hand. One call to msgspec proves that, and such a read
goes straight to the caller: no event is cut out of it, and no chunk is made. Among thousands of streams each
object that a read touches is a miss in the CPU's cache, so a run has all that it needs at hand, and leaves
the decoder, the transcript and the time limits to be told now and then.
"""

from collections.abc import Callable
from functools import lru_cache

from ..adapters.formats.dialect import Event, Piece, Skimmer
from ..runtime.tasks import loop_clock
from .call import Caller

_LONGEST = 2**16  # bytes between two reports


class Run:
    """Deltas of one place, framed as the one before them was. It is reported every `period` seconds."""

    __slots__ = (
        "_between",
        "_clock",
        "_due",
        "_ending",
        "_period",
        "_skim",
        "caller",
        "event",
        "otherwise",
        "piece",
        "send",
        "size",
        "texts",
    )

    caller: Caller
    send: Callable[[bytes], None]
    otherwise: Callable[[bytes], None]
    """The long way. It is also given no bytes, when a report is due or the caller is behind."""

    def __init__(self, raw: bytes, event: Event, piece: Piece, skim: Skimmer, period: float) -> None:
        self._ending, self._between = _framing(raw[: raw.find(b"{")][-100:], raw.endswith(b"\r\n"))
        self.event, self.piece, self._skim = event, piece, skim
        self._clock, self._period = loop_clock(), period
        self.start_afresh()

    def start_afresh(self) -> None:
        self.texts: list[str] = []
        self.size = 0
        self._due = self._clock() + self._period

    @property
    def is_due(self) -> bool:
        return self.size > _LONGEST or self._clock() >= self._due

    def take(self, data: bytes) -> bool:
        """Whether `data` is whole events of this run. If so, it counts as passed on."""
        ending = self._ending
        if not data.endswith(ending):
            return False
        try:
            self.texts += self._skim((ending + data).replace(self._between, b"\n"))
        except (ValueError, RecursionError):
            return False
        self.size += len(data)
        return True

    def feed(self, data: bytes) -> None:
        """For a read that begins where an event does."""
        if not self.take(data):
            self.otherwise(data)
            return
        self.send(data)
        if self.caller.behind or self.size > _LONGEST or self._clock() >= self._due:
            self.otherwise(b"")


@lru_cache(32)
def _framing(opening: bytes, has_cr: bool) -> tuple[bytes, bytes]:
    """What ends an event, and what lies between the data of two. Streams that are alike share these."""
    ending = b"\r\n\r\n" if has_cr else b"\n\n"
    return ending, ending + opening
