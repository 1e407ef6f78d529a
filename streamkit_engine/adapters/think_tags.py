"""Thinking that a server has left in the text, as `<think>...</think>` before the answer.

    opening --`<think>`--> thinking --`</think>`--> closed --anything but whitespace--> answer
       +--anything else, whitespace aside--> absent

What may yet turn out to be a tag is held back, so the result is the same at any split. The answer is always
the end of what the server sent, and a tag inside it is text.
"""

from enum import Enum, auto

from ..chunks import Chunk, Reasoning, Text
from .values import pack, unpack

_OPEN, _CLOSE = "<think>", "</think>"
_MOST_BLANKS = 8  # before the tag; more would hide a reply that only drips spaces


class _Phase(Enum):
    OPENING = auto()
    THINKING = auto()
    CLOSED = auto()
    ANSWER = auto()
    ABSENT = auto()


class ThinkTags:
    """Takes a reply's text, and gives it as `Reasoning` and `Text`."""

    __slots__ = ("_held", "_phase", "_sent", "shown", "thought")

    def __init__(self) -> None:
        self._phase = _Phase.OPENING
        self._held = ""
        self._sent = bytearray()
        self.shown = 0
        """The characters given as `Text`."""
        self.thought = 0
        """The bytes that came before the answer."""

    @property
    def absent(self) -> bool:
        """The reply has no tags, so the rest of its text need not come this way."""
        return self._phase is _Phase.ABSENT

    @property
    def undecided(self) -> bool:
        return self._phase is _Phase.OPENING

    @property
    def sent(self) -> str:
        """The text as it came, tags and all."""
        return unpack(self._sent)

    def read(self, text: str, out: list[Chunk]) -> None:
        self._sent += pack(text)
        text, self._held = self._held + text, ""
        if self._phase is _Phase.OPENING:
            text = self._open(text)
        if self._phase is _Phase.THINKING:
            self.thought = len(self._sent)
            text = self._think(text, out)
        if self._phase is _Phase.CLOSED:
            text = text.lstrip()
            self._phase = _Phase.ANSWER if text else _Phase.CLOSED
        if text:
            self.shown += len(text)
            out.append(Text(text))

    def flush(self, out: list[Chunk]) -> None:
        """The reply has ended, so what was held is no tag."""
        if self._held:
            out.append(Text(self._held) if self.undecided else Reasoning(self._held))
        if self.undecided:
            self._phase = _Phase.ABSENT

    def _open(self, text: str) -> str:
        start = text.lstrip()
        if len(text) - len(start) <= _MOST_BLANKS:
            if start.startswith(_OPEN):
                self._phase = _Phase.THINKING
                return start.removeprefix(_OPEN)
            if _OPEN.startswith(start):
                self._held = text
                return ""
        self._phase = _Phase.ABSENT
        return text

    def _think(self, text: str, out: list[Chunk]) -> str:
        thought, closed, rest = text.partition(_CLOSE)
        if closed:
            self._phase = _Phase.CLOSED
        elif "<" in thought:
            at = thought.rindex("<")
            if _CLOSE.startswith(thought[at:]):
                thought, self._held = thought[:at], thought[at:]
        if thought:
            out.append(Reasoning(thought))
        return rest
