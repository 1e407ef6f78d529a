"""Source code that is still arriving."""

from rich.console import Console, ConsoleOptions
from rich.syntax import Syntax

from .growing import GrowingText, Lines, screenful_start, split_lines

_HIGHLIGHT_EVERY = 0.25
_REST_PER_WORK = 10  # a long text is highlighted more rarely, so that it takes a tenth of the time at most


class StreamingCodeBlock(GrowingText):
    """While it streams, new lines wait a moment for their colours. At the end it is rich's `Syntax`."""

    def __init__(
        self, text: str = "", is_streaming: bool = True, *, language: str = "text", theme: str = "monokai"
    ) -> None:
        super().__init__(text, is_streaming)
        self._language = language
        self._theme = theme
        self._replace("")

    def _grow(self, delta: str) -> None:
        self._code.append(delta)
        self._recent.append(delta)

    def _replace(self, text: str) -> None:
        self._code = [text]
        self._recent = [text]
        self._highlighted: Lines = []
        self._highlighted_to = 0
        self._highlighted_for: object = None
        self._due = 0.0

    def _lines(self, code: str, language: str, console: Console, options: ConsoleOptions) -> Lines:
        return split_lines(console.render(Syntax(code, language, theme=self._theme, word_wrap=True), options))

    def _draw(self, console: Console, options: ConsoleOptions) -> Lines:
        code = "".join(self._code)
        self._code = [code]
        end = code.rfind("\n") + 1 if self._is_streaming else len(code)
        wanted = (console, options, self._is_streaming)
        now = console.get_time()
        if wanted != self._highlighted_for or (end > self._highlighted_to and now >= self._due):
            lines = self._lines(code[:end], self._language, console, options)
            # While streaming, the empty line after the last line feed is where the rest goes.
            self._highlighted = lines[:-1] if self._is_streaming else lines
            self._highlighted_to, self._highlighted_for = end, wanted
            self._due = now + max(_HIGHLIGHT_EVERY, (console.get_time() - now) * _REST_PER_WORK)
        if not self._is_streaming:
            return self._highlighted
        return self._highlighted + self._lines(code[self._highlighted_to :], "text", console, options)

    def _draw_tail(self, console: Console, options: ConsoleOptions, height: int) -> Lines:
        code = "".join(self._recent)
        self._recent = [code[screenful_start(code, height, options.max_width) :]]
        return self._lines(self._recent[0], self._language, console, options)
