"""What the renderables of a growing text share: its updates, its cursor and its bounded tail."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment

from .escapes import inert

CURSOR = "▋"
Lines = list[list[Segment]]


class Drawing:
    """A renderable made of a function."""

    def __init__(self, draw: Callable[[Console, ConsoleOptions], Iterable[Segment]]) -> None:
        self._draw = draw

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        return self._draw(console, options.update(height=None))


class GrowingText(ABC):
    """Updates only take note. The work is done when drawing, which `Live` does in a thread of its own."""

    def __init__(self, text: str, is_streaming: bool) -> None:
        self._lock = threading.RLock()
        self._seen: list[str] = []
        self._unseen = [text]
        self._is_streaming = is_streaming

    @property
    def text(self) -> str:
        """All the text so far."""
        with self._lock:
            self._catch_up()
            self._seen = ["".join(self._seen)]
            return self._seen[0]

    @property
    def is_streaming(self) -> bool:
        """More text may come, so a cursor is shown."""
        return self._is_streaming

    def append(self, delta: str) -> None:
        """Add to the text, at a cost that does not depend on its length."""
        with self._lock:
            if self._is_streaming:
                self._unseen.append(delta)
            else:
                self.update(self.text + delta)

    def update(self, text: str, is_streaming: bool = True) -> None:
        """Set the whole text. It need not begin with the old one, so this also serves for a rewind."""
        with self._lock:
            old = self.text
            if text.startswith(old) and (self._is_streaming or (text == old and not is_streaming)):
                self._grow(inert(text[len(old) :]))
            else:
                self._replace(inert(text))
            self._seen = [text]
            self._is_streaming = is_streaming

    def finish(self) -> None:
        """The text is complete."""
        with self._lock:
            self._is_streaming = False

    def tail(self, height: int = 12) -> RenderableType:
        """A view of the last `height` lines that stays current, and costs the same however long the text."""

        def draw(console: Console, options: ConsoleOptions) -> list[Segment]:
            rows = max(min(height, options.size.height - 1), 1)
            with self._lock:
                self._catch_up()
                lines = self._with_cursor(self._draw_tail(console, options, rows), options.max_width)
            return _joined(lines[-rows:])

        return Drawing(draw)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        with self._lock:
            self._catch_up()
            lines = self._draw(console, options.update(height=None))
            return _joined(self._with_cursor(lines, options.max_width))

    def _catch_up(self) -> None:
        if self._unseen:
            self._seen.append("".join(self._unseen))
            self._unseen.clear()
            self._grow(inert(self._seen[-1]))

    def _with_cursor(self, lines: Lines, width: int) -> Lines:
        """The cursor is drawn over the padding: in the source it would change what a line means."""
        if not self._is_streaming:
            return lines
        for at in reversed(range(len(lines))):
            if end := cell_len("".join(segment.text for segment in lines[at]).rstrip()):
                if end >= width:
                    break
                line = Segment.adjust_line_length(lines[at], width)
                before, under, after = Segment.divide(line, [end, end + 1, width])
                cursor = Segment(CURSOR, under[0].style if under else None)
                return [*lines[:at], [*before, cursor, *after], *lines[at + 1 :]]
        return [*lines, [Segment(CURSOR)]]

    @abstractmethod
    def _grow(self, delta: str) -> None: ...

    @abstractmethod
    def _replace(self, text: str) -> None: ...

    @abstractmethod
    def _draw(self, console: Console, options: ConsoleOptions) -> Lines: ...

    @abstractmethod
    def _draw_tail(self, console: Console, options: ConsoleOptions, height: int) -> Lines: ...


def split_lines(segments: Iterable[Segment]) -> Lines:
    return list(Segment.split_lines(segments))


def _joined(lines: Lines) -> list[Segment]:
    end = Segment.line()
    return [segment for line in lines for segment in (*line, end)]


def screenful_start(text: str, height: int, width: int) -> int:
    """Where to cut `text` so that about `height` rows remain, or 0 while it has under twice that.

    Cutting in steps keeps the lines of a long paragraph from being wrapped anew on every frame.
    """
    if len(text) <= 2 * height * width and text.count("\n") <= 2 * height:
        return 0
    floor = max(len(text) - height * width * 5 // 4, 0)
    start = len(text)
    for _ in range(height + 1):
        start = text.rfind("\n", max(floor - width, 0), start)
        if start < floor:
            break
    if start >= 0:
        return start + 1
    return floor and (text.find(" ", floor, floor + width) + 1 or floor)
