"""Join a later reply on to what the caller has been shown.

Each text that was shown gets a `Join` of its own, which swallows what the caller has. Where a `Client` would
rewind, we cannot, so that is `Diverged`. All else that was shown must come again, equal and in order, before
anything new may pass. What passes has the first reply's ids and numbers.
"""

from collections.abc import Iterator, Mapping
from copy import deepcopy

from ..adapters.formats.dialect import Dialect, Event, Piece, Place, Reading, Role
from ..chunks import Chunk, Done, Rewind, Text
from ..errors import StreamError
from ..resume.joins import Join, JoinKind
from ..resume.source import Sink
from ..runtime.slices import TimeSlices
from ..state import StreamState
from .events import event_in
from .transcript import Transcript


class Diverged(StreamError):
    """The later reply is not the one that the caller has the start of."""

    retryable = True

    def __init__(self) -> None:
        super().__init__("the reply was cut, and the next attempt gave a different one")


class _Seam(Sink):
    """Where the new text of one place meets the old."""

    __slots__ = ("_is_strict", "_join", "_new", "_rewound", "_sample", "unmatched")

    def __init__(self, old: str, kind: JoinKind) -> None:
        super().__init__("seam", StreamState([Text(old)]), TimeSlices())
        self._new: list[str] = []
        self._rewound = False
        # Thinking is joined as text is, but whitespace left over in it harms nothing.
        self._is_strict = kind is not JoinKind.THINKING
        self._join = Join(self, kind if self._is_strict else JoinKind.PREFILL)
        self._sample: tuple[Event, Piece] | None = None
        self.unmatched = len(old) if kind is JoinKind.RESTART else len(old.rstrip()) * (kind is JoinKind.ECHO)
        """How much of the old text has yet to come again."""

    def push(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            if type(chunk) is Text:
                self._new.append(chunk.delta)
            self._rewound |= type(chunk) is Rewind and self._is_strict

    def trim(self, event: Event, piece: Piece) -> bool:
        """Leave in the piece only what is new, and say whether anything is."""
        self.unmatched = max(self.unmatched - len(piece.text), 0)
        self._join.push([Text(piece.text)])
        if self._rewound:
            raise Diverged
        self._sample = event, piece
        return self._put_new(piece)

    def _put_new(self, piece: Piece) -> bool:
        piece.holder[piece.key] = "".join(self._new)
        self._new.clear()
        return bool(piece.text)

    def close(self) -> Event | None:
        """No more of this text will come. Returns a delta of any that was held back as a possible echo."""
        self._join.close(Done())
        if (
            self._rewound and self._new
        ):  # with nothing new, only whitespace at the old text's end is left over
            raise Diverged
        if not (self._new and self._sample):
            return None
        event, piece = deepcopy(self._sample)
        self._put_new(piece)
        return event


class Splice:
    """For one attempt.

    Args:
        kinds: How the new text and the new reasoning relate to the old. Whatever is missing starts over.
        carried: The tokens that the attempt was given to continue, if it continues.
    """

    def __init__(
        self, dialect: Dialect, shown: Transcript, kinds: Mapping[str, JoinKind], carried: int | None
    ) -> None:
        self._dialect = dialect
        self._rewriter = dialect.rewriter(shown.events(), event_in(shown.last) or {}, carried)
        self._facts = shown.facts()[::-1]
        self._seams: dict[Place, _Seam] = {
            place: _Seam(str(text), kinds.get(place.kind, JoinKind.RESTART))
            for place, text in shown.texts.items()
        }
        self._opened = False  # the new reply is past its opening, which the caller has had from the old

    @property
    def renamed(self) -> dict[str, str]:
        return self._rewriter.renamed

    @property
    def is_behind(self) -> bool:
        return bool(self._facts) or any(seam.unmatched for seam in self._seams.values())

    def events(self, event: Event) -> Iterator[tuple[bytes, Reading]]:
        """What the caller gets for one of the new reply's events."""
        for aligned in self._rewriter.align(event):
            yield from self._compare(aligned, self._dialect.read(aligned))

    def _compare(self, event: Event, reading: Reading) -> Iterator[tuple[bytes, Reading]]:
        self._opened |= bool(reading.pieces) or reading.ends
        new_text = False
        for piece in reading.pieces:
            seam = self._seams.get(piece.place)
            new_text |= seam.trim(event, piece) if seam else True
        old_facts = min(len(self._facts), len(reading.facts))
        if any(fact != self._facts.pop() for fact in reading.facts[:old_facts]):
            raise Diverged
        new_facts = len(reading.facts) > old_facts
        ends = reading.ends and not self.is_behind  # some servers put a finish reason on every event
        is_new = new_text or new_facts or ends
        if is_new and (self.is_behind or old_facts):
            raise Diverged
        if ends or (new_facts and reading.role is not Role.CONTENT):
            yield from self.close()
        is_aside = not (reading.pieces or reading.facts) and self._opened and not self.is_behind
        if is_new or is_aside:
            yield self._written(event)

    def close(self) -> Iterator[tuple[bytes, Reading]]:
        """The texts that were shown have ended, or the whole reply has."""
        if self.is_behind:
            raise Diverged
        seams, self._seams = self._seams, {}
        yield from map(self._written, filter(None, [seam.close() for seam in seams.values()]))

    def _written(self, event: Event) -> tuple[bytes, Reading]:
        self._rewriter.number(event)
        return self._dialect.write(event), self._dialect.read(event)
