"""A tool call whose arguments are arriving. They are parsed once, whole, and never repaired."""

import os
from typing import Any

from ..chunks import Chunk, Rewind, ToolCallDelta, ToolCallReady, ToolCallStart, ToolProgress, ToolResult
from ..messages import ToolCall
from ..runtime.json import dumps, loads
from .values import pack, unpack


def new_call_id() -> str:
    return f"call_{os.urandom(12).hex()}"


def parse_arguments(text: str) -> tuple[Any, str | None]:
    """The `args` and `raw_args` of a call."""
    try:
        args = loads(text.strip() or "{}")
    except (ValueError, RecursionError):
        return None, text
    return {} if args is None else args, None


def error_text(error: Any) -> str:
    """A tool's error, which servers send as a string, an `Error` object or any JSON."""
    if isinstance(error, dict) and isinstance(error.get("message"), str):
        error = error["message"]
    if error is None or error is True or error == "":
        return "the tool failed"
    return error if isinstance(error, str) else dumps(error)


class OpenCall:
    __slots__ = ("arguments", "id", "name")

    def __init__(self, id: str | None, name: str) -> None:
        self.id = id or new_call_id()
        self.name = name
        self.arguments = bytearray()

    def add(self, delta: str, out: list[Chunk]) -> None:
        if delta:
            self.arguments += pack(delta)
            out.append(ToolCallDelta(self.id, delta))

    def ready(self, *, cut: bool = False) -> ToolCallReady:
        """With `cut`, the reply stopped in this call, so no arguments does not mean `{}`."""
        text = unpack(self.arguments)
        if cut and not text.strip():
            return ToolCallReady(self.id, self.name, None, text)
        return ToolCallReady(self.id, self.name, *parse_arguments(text))


class UnendedCalls:
    """Follows a reply's chunks, for the calls whose arguments nothing has ended."""

    __slots__ = ("_calls",)

    def __init__(self) -> None:
        self._calls: dict[str, OpenCall] = {}

    def follow(self, chunk: Chunk) -> None:
        match chunk:
            case ToolCallStart(id, name):
                self._calls[id] = OpenCall(id, name)
            case ToolCallDelta(id, delta) if id in self._calls:
                self._calls[id].add(delta, [])
            case ToolCallReady(id) | ToolProgress(id) | ToolResult(id):
                self._calls.pop(id, None)
            case Rewind(tool_calls=standing):
                self._calls = {id: self._calls[id] for id in standing if id in self._calls}

    def end(self) -> list[ToolCallReady]:
        return [call.ready(cut=True) for call in self._calls.values()]


def tool_result(
    call: ToolCall | ToolCallReady | str,
    result: Any = None,
    *,
    error: BaseException | str | None = None,
    elapsed: float | None = None,
) -> ToolResult:
    """What a tool that your application ran returned, or its `error`. `call` is the call or its id."""
    if isinstance(error, BaseException):
        error = str(error) or type(error).__name__
    return ToolResult(call if isinstance(call, str) else call.id, result, error, elapsed)
