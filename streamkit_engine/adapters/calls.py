"""Tool calls whose arguments are arriving. Arguments are parsed whole, and never repaired."""

import json
import operator
import os
from itertools import dropwhile
from typing import Any

from ..chunks import Chunk, Rewind, ToolCallDelta, ToolCallReady, ToolCallStart, ToolProgress, ToolResult
from ..messages import ToolCall
from ..runtime.json import dumps, loads
from .values import unpack

_MOST_REPEATS = 8


def new_call_id() -> str:
    return f"call_{os.urandom(12).hex()}"


def parse_arguments(text: str) -> tuple[Any, str | None]:
    """The `args` and `raw_args` of a call."""
    try:
        args = loads(text.strip() or "{}")
    except (ValueError, RecursionError):
        return None, text
    return {} if args is None else args, None


def _sent_again(text: str) -> dict[str, Any] | None:
    """The one object in a text that only repeats it, perhaps after `{}`. None if there is any doubt."""
    objects: list[Any] = []
    rest = text.strip()
    while rest and len(objects) < _MOST_REPEATS:
        try:
            end = json.JSONDecoder().raw_decode(rest)[1]
            objects.append(loads(rest[:end]))
        except (ValueError, RecursionError):
            return None
        rest = rest[end:].lstrip()
    if rest or not objects or not all(isinstance(each, dict) for each in objects):
        return None
    versions = set(map(_canonical, dropwhile(operator.not_, objects)))
    return objects[-1] if len(versions) <= 1 else None


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def error_text(error: Any) -> str:
    """A tool's error, which servers send as a string, an `Error` object or any JSON."""
    if isinstance(error, dict) and isinstance(error.get("message"), str):
        error = error["message"]
    if error is None or error is True or error == "":
        return "the tool failed"
    return error if isinstance(error, str) else dumps(error)


class OpenCall:
    """One call. If a server sends its arguments more than once, that is undone where it takes no guess."""

    __slots__ = ("_latest", "arguments", "id", "name", "shared_id")

    def __init__(self, id: str | None, name: str) -> None:
        self.id = id or new_call_id()
        self.name = name
        self.arguments = bytearray()
        self.shared_id: str | None = None
        """The id that it came with, if an earlier call has that too. Its chunks are then held back."""
        self._latest = 0  # where the last fragment begins that held all of the arguments so far

    @property
    def size(self) -> int:
        """The bytes of its arguments, repeats aside."""
        return len(self.arguments) - self._latest

    def add(self, delta: str, out: list[Chunk]) -> None:
        if not delta:
            return
        packed = delta.encode("utf-8", "surrogatepass")
        if delta[0] == "{" and self.size <= len(packed):
            so_far = self.arguments[self._latest :]
            if packed.startswith(so_far) or so_far == b"{}":
                self._latest = len(self.arguments)
        self.arguments += packed
        if self.shared_id is None:
            out.append(ToolCallDelta(self.id, delta))

    def ready(self, *, cut: bool = False) -> ToolCallReady:
        """With `cut`, the reply stopped in this call, so its arguments must parse just as they came."""
        text = unpack(self.arguments)
        if cut and not text.strip():
            return ToolCallReady(self.id, self.name, None, text)
        args, raw_args = parse_arguments(text)
        if args is None and not cut:
            args = _sent_again(unpack(self.arguments[self._latest :]))
        return ToolCallReady(self.id, self.name, args, raw_args if args is None else None)


class Calls:
    """The calls of one reply that are the caller's to run. Each is given once, under an id of its own.

    A call with an earlier one's id is held back until it ends. With the same name and arguments it is that
    call, sent twice. Otherwise it is another, and gets a new id.
    """

    __slots__ = ("_firsts", "_others")

    def __init__(self) -> None:
        self._firsts: dict[str, ToolCallReady | None] = {}
        self._others: set[str] = set()

    def begin(self, call: OpenCall, out: list[Chunk]) -> None:
        if call.id in self._firsts:
            call.shared_id, call.id = call.id, new_call_id()
        else:
            self._firsts[call.id] = None
            out.append(ToolCallStart(call.id, call.name))

    def end(self, call: OpenCall, ready: ToolCallReady, out: list[Chunk]) -> bool:
        """Says whether the call counts."""
        if call.shared_id is None:
            self._firsts[call.id] = ready
        else:
            first = self._firsts[call.shared_id]
            identity = _identity(call.shared_id, ready)
            if identity in self._others or (first and _identity(first.id, first) == identity):
                return False
            self._others.add(identity)
            out.append(ToolCallStart(call.id, ready.name))
        out.append(ready)
        return True


def _identity(id: str, call: ToolCallReady) -> str:
    return _canonical([id, call.name, call.args, call.raw_args])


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

    def end(self, *, cut: bool) -> list[ToolCallReady]:
        """Nothing said that these were whole, so no arguments does not mean `{}`."""
        calls = self._calls.values()
        return [call.ready(cut=cut or not call.arguments.strip()) for call in calls]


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
