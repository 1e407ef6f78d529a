"""One turn of `streamkit chat` on the screen: the answer on standard output, all else on standard error."""

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text as Line

from ..agents.images import in_words
from ..chunks import Chunk, Diff, Rewind, Text, ToolCallReady, ToolProgress, ToolResult
from ..messages import ToolCall, ToolStatus
from ..queue import Stream, Update
from ..runtime.json import dumps
from ..state import Status, StreamState
from ..terminal import StreamingMarkdown, StreamStatus, inert
from ..terminal.escapes import one_line

_LONGEST_LINE = 300
_ENDINGS = {
    "length": "The answer was cut off by the token limit.",
    "max_steps": "The step limit was reached before an answer; see --max-steps.",
    "content_filter": "The provider's content filter stopped the answer.",
    "refusal": "The model refused.",
}


class TurnView:
    """Into a pipe, text is written only once no retry can take it back."""

    def __init__(self, out: Console, err: Console) -> None:
        self.status = Status.PENDING
        self._out, self._err = out, err
        self._state = StreamState()
        self._settled = 0  # characters of earlier steps
        self._markdown = StreamingMarkdown()
        self._spinner = StreamStatus(self.status)
        self._live: Live | None = None
        self._resume()

    def show(self, update: Update) -> None:
        self.status = update.status
        self._spinner.update(update.status)
        for chunk in update.chunks:
            self._state.apply([chunk])
            self._show_chunk(chunk)
        self._resume()
        self._print_finished()

    def _show_chunk(self, chunk: Chunk) -> None:
        match chunk:
            case Text(delta):
                self._markdown.append(delta)
            case Rewind(text):
                self._markdown.update(text[self._settled :])
            case ToolCallReady(id) if (call := self._call(id)).server:
                self._note(f"{_signature(call)}, run by the provider")
            case ToolProgress(id, message) if not (call := self._call(id)).server:
                self.pause()
                self._note(f"{call.name}: {message}" if message else _signature(call))
            case ToolResult(id, error=error) if not (call := self._call(id)).server:
                self.pause()
                outcome = error or dumps(in_words(chunk, "[image]").result)
                self._note(f"{call.name} -> {outcome}", "red" if error else "dim")
            case Diff(id):
                self._note(f"proposed change: {id}")

    def _call(self, id: str) -> ToolCall:
        return next(call for call in self._state.tool_calls if call.id == id)

    def _resume(self) -> None:
        if self._out.is_terminal and not self._live:
            self._live = Live(Group(self._markdown.tail(), self._spinner), console=self._out, transient=True)
            self._live.start()

    def _print_finished(self) -> None:
        if self._out.is_terminal and (finished := self._markdown.take_finished()):
            self._out.print(finished)

    def pause(self) -> None:
        """The step has ended: print its text for good, and free the screen."""
        if self._live:
            self._live.stop()
            self._live = None
        self._markdown.finish()
        if text := self._markdown.text.strip("\n"):
            self._print_finished()
            if not self._out.is_terminal:
                print(inert(text), file=self._out.file, flush=True)
        self._settled, self._markdown = len(self._state.text), StreamingMarkdown()

    def _note(self, text: str, style: str = "dim") -> None:
        line = one_line(text[:_LONGEST_LINE]) + ("..." if len(text) > _LONGEST_LINE else "")
        (self._out if self._live else self._err).print(Line(line, style), soft_wrap=True)

    def close(self, stream: Stream) -> None:
        self._markdown.update(stream.text[self._settled :])
        self.pause()
        for source in stream.state.sources:
            self._note(f"source: {source.get('title') or ''} {source.get('url') or ''}")
        for call in stream.tool_calls:
            if call.status is ToolStatus.EXECUTING:
                self._note(f"{call.name} was interrupted; it may or may not take effect.", "yellow")
        if (done := stream.state.done) is None:
            self._err.print(StreamStatus(stream.status, stream.error))
        elif done.finish_reason in _ENDINGS:
            self._note(done.refusal or _ENDINGS[done.finish_reason], "yellow")


def _signature(call: ToolCall) -> str:
    return f"{call.name}({dumps(call.args)})"
