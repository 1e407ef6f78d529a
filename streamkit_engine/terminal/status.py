"""Where one stream stands, in a line."""

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from ..state import Status
from .escapes import one_line

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_FRAMES_PER_SECOND = 12.5
_LONGEST_ERROR = 500
_LOOKS = {
    Status.PENDING: ("·", "dim"),
    Status.STREAMING: (_SPINNER, "cyan"),
    Status.RETRYING: (_SPINNER, "yellow"),
    Status.DONE: ("✓", "green"),
    Status.ERROR: ("✗", "red"),
    Status.ABORTED: ("■", "magenta"),
}


def colour(status: Status) -> str:
    return _LOOKS[status][1]


def symbol(status: Status, console: Console) -> Text:
    """A spinner's frame follows the clock, so it turns even if its renderable is made anew each time."""
    frames, style = _LOOKS[status]
    frame = frames[int(console.get_time() * _FRAMES_PER_SECOND) % len(frames)]
    return Text("*" if console.options.ascii_only else frame, style)


class StreamStatus:
    """A spinner or a mark, the status, and the error if there is one."""

    def __init__(self, status: Status | str, error: BaseException | str | None = None) -> None:
        self.update(status, error)

    def update(self, status: Status | str, error: BaseException | str | None = None) -> None:
        """Show another status, and its error if it has one."""
        self._status = Status(status)
        self._error = "" if error in (None, "") else one_line(str(error) or type(error).__name__)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        line = Text.assemble(symbol(self._status, console), " ", (self._status.value, colour(self._status)))
        if self._error:
            cut = "..." if len(self._error) > _LONGEST_ERROR else ""
            line.append(f": {self._error[:_LONGEST_ERROR]}{cut}")
        yield line
