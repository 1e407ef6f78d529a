"""What the caller has been shown, in as little memory as will let a later attempt join on to it."""

from typing import Any

from ..adapters.formats.dialect import Dialect, Event, Place, Reading, Role
from ..chunks import Reasoning, Text
from ..runtime.json import encodable
from ..state import StreamState
from .events import event_in

_FOLD_AT = 64  # a short string costs some 50 bytes, so deltas are folded into blocks

WAITS = Reading(Role.FRAME)
"""For bytes that are held until something follows them, and are not read."""


class Growing:
    """One place's text."""

    __slots__ = ("_blocks", "_recent", "deltas", "ends_blank")

    def __init__(self) -> None:
        self._blocks: list[str] = []
        self._recent: list[str] = []
        self.deltas = 0
        self.ends_blank = False

    def add(self, deltas: list[str]) -> None:
        self.deltas += len(deltas)
        self.ends_blank = deltas[-1].isspace()
        self._recent.append("".join(deltas))
        if len(self._recent) > _FOLD_AT:
            self._blocks.append("".join(self._recent))
            self._recent.clear()

    @property
    def tokens(self) -> int:
        """Its deltas, less a blank one at the end, which a prefill leaves out."""
        return self.deltas - self.ends_blank

    def __str__(self) -> str:
        return "".join(self._blocks + self._recent)


class Transcript:
    """Deltas are kept as their text, and only the few events that show anything else are kept whole."""

    __slots__ = ("_dialect", "_has_text", "_thought_again", "has_content", "last", "notable", "texts")

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self.texts: dict[Place, Growing] = {}
        self.notable: list[bytes] = []
        """The events that have facts."""
        self.last = b""
        """The last event, keep-alives aside. Empty if there has been none."""
        self.has_content = self._has_text = self._thought_again = False

    def add(self, raw: bytes, reading: Reading) -> None:
        if reading.role is Role.IDLE or reading is WAITS:
            return
        self.last = raw
        self.has_content |= reading.role is not Role.FRAME
        if reading.facts:
            self.notable.append(raw)
        for piece in reading.pieces:
            if piece.place not in self.texts:
                self.texts[piece.place] = Growing()
            self.texts[piece.place].add([piece.text])
            self._thought_again |= self._has_text and piece.place.kind == "reasoning"
            self._has_text |= piece.place.kind == "text"

    def events(self) -> list[Event]:
        return [event for event in map(event_in, self.notable) if event]

    def facts(self) -> list[Any]:
        return [fact for event in self.events() for fact in self._dialect.read(event).facts]

    @property
    def characters(self) -> int:
        return sum(len(str(text)) for text in self.texts.values())

    def state(self) -> StreamState | None:
        """What was shown, if it is only text and reasoning that could be sent back as they are."""
        by_kind: dict[str, Growing] = {place.kind: text for place, text in self.texts.items()}
        reasoning, text = str(by_kind.get("reasoning", "")), str(by_kind.get("text", ""))
        if (
            len(by_kind) < len(self.texts)
            or self._thought_again
            or "refusal" in by_kind
            or not self._dialect.is_plain(self.facts())
            or encodable(reasoning + text) != reasoning + text  # it has half a surrogate pair
            or text.lstrip().startswith("<think>")  # a chat template may cut that out of a prefill
        ):
            return None
        state = StreamState()
        for kind, chunk in ("reasoning", Reasoning), ("text", Text):
            if kind in by_kind:  # tokens are estimated by the number of deltas
                state.apply([chunk("")] * (by_kind[kind].tokens - 1) + [chunk(str(by_kind[kind]))])
        return state
