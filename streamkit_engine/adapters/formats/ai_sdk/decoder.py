"""The Vercel AI SDK: the UI message stream, the v4 data stream, and `fullStream` parts."""

from typing import Any

import msgspec

from ....chunks import (
    Approval,
    Chunk,
    Reasoning,
    Rewind,
    Text,
    ToolCallDelta,
    ToolCallReady,
    ToolCallStart,
    ToolProgress,
    ToolResult,
    Usage,
)
from ....errors import ProviderError, Truncated
from ....runtime.json import dumps
from ...calls import error_text, new_call_id
from ...decoder import Decoder
from ...failures import provider_error
from ...values import KEEP_ALIVES, Wire, pack, tokens, unpack

# A v4 line's code: the part that it stands for, and the field that a bare value fills.
_V4_LINES = {
    b"0:": ("text-delta", "delta"),
    b"g:": ("reasoning-delta", "delta"),
    b"3:": ("error", "error"),
    b"b:": ("tool-input-start", None),
    b"c:": ("tool-input-delta", None),
    b"9:": ("tool-call", None),
    b"a:": ("tool-result", None),
    b"h:": ("source", None),
    b"f:": ("start-step", None),
    b"e:": ("finish-step", None),
    b"d:": ("finish", None),
}
_TEXT = ("text-delta", "text")
_REASONING = ("reasoning-delta", "reasoning")
_STARTS = ("tool-input-start", "tool-call-streaming-start")
_DELTAS = ("tool-input-delta", "tool-call-delta")
_CALLS = ("tool-input-available", "tool-call", "tool-input-error")
_RESULTS = ("tool-output-available", "tool-result")
_FAILURES = ("tool-output-error", "tool-error", "tool-output-denied")
_SOURCES = ("source", "source-url", "source-document")


class _Part(Wire, rename="camel"):
    type: str = ""
    id: str | None = None
    delta: str | None = None
    text: str | None = None
    text_delta: str | None = None
    input_text_delta: str | None = None
    args_text_delta: str | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None
    provider_executed: bool | None = None
    input: Any = None
    args: Any = None
    invalid: bool | None = None
    output: Any = None
    result: Any = None
    preliminary: bool | None = None
    approval_id: str | None = None
    tool_call: "_Part | None" = None
    error: Any = None
    error_text: str | None = None
    source: "_Part | None" = None
    url: str | None = None
    title: str | None = None
    filename: str | None = None
    finish_reason: str | None = None
    raw_finish_reason: Any = None
    usage: dict[str, Any] | None = None
    total_usage: dict[str, Any] | None = None


class AISDKDecoder(Decoder):
    """Decodes the Vercel AI SDK's UI messages, v4 data lines and `fullStream` parts.

    It takes the options of `Decoder`.
    """

    __slots__ = (
        "_aliases",
        "_approvals",
        "_arriving",
        "_error",
        "_given",
        "_names",
        "_reason",
        "_reasoning",
        "_step",
        "_text",
        "_unanswered",
    )
    _shape = _Part
    _parse = msgspec.json.Decoder(_Part).decode
    _known = frozenset(
        (*_TEXT, *_REASONING, *_STARTS, *_DELTAS, *_CALLS, *_RESULTS, *_FAILURES, "error", "finish")
    )

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._text, self._reasoning = bytearray(), bytearray()
        self._names: dict[str, str] = {}
        self._arriving: dict[str, bytearray] = {}  # the arguments of calls that have not ended
        self._unanswered: set[str] = set()
        self._given: dict[str, tuple[str | None, Any]] = {}  # the name and arguments of those that have
        self._aliases: dict[str, str] = {}  # for an id that a second call has come with, that call's own
        self._reason: str | None = None  # of the last step
        self._approvals = 0
        self._step = (0, 0, 0, 0, 0)  # how much of each kind there was when the step began
        self._error: ProviderError | None = None

    def _stray(self, line: bytes, out: list[Chunk]) -> None:
        if line.startswith(b'{"type"') and line.rstrip().endswith(b"}"):
            self._head = None
            self._read_frames([(line, None)], out)
        elif line[:2] in _V4_LINES:
            kind, field = _V4_LINES[line[:2]]
            try:
                value = msgspec.json.decode(line[2:])
            except ValueError:
                value = self._loads(line[2:])
            self._value({**({field: value} if field else value), "type": kind}, out)
        else:
            super()._stray(line, out)

    def _handle(self, part: _Part, out: list[Chunk]) -> None:
        kind = part.type
        if kind in _TEXT or kind in _REASONING:
            if delta := part.delta or part.text or part.text_delta:
                if not delta.isspace():
                    self.events += 1
                if kind in _TEXT:
                    self._text += pack(delta)
                    out.append(Text(delta))
                else:
                    self._reasoning += pack(delta)
                    out.append(Reasoning(delta))
        elif kind and kind not in KEEP_ALIVES:
            if kind in _DELTAS:
                self._read_arguments(part, out)
            else:
                self.events += 1
                (self._read_tool if kind.startswith("tool-") else self._read_other)(part, out)
        elif part.error:
            raise provider_error({"error": part.error})

    def _read_other(self, part: _Part, out: list[Chunk]) -> None:
        kind = part.type
        if kind in ("start-step", "step-start"):
            self._step = (
                len(self._text),
                len(self._reasoning),
                len(self._names),
                self._approvals,
                len(self._sources),
            )
        elif kind == "reset-step":
            self._reset(out)
        elif kind in ("finish-step", "step-finish"):
            self._reason = self._endings.beside(part.finish_reason, part.raw_finish_reason)
            self._usage = _summed(self._usage or {}, part.usage) if part.usage else self._usage
        elif kind in _SOURCES:
            source = part.source or part
            self._cite({"url": source.url, "title": source.title, "filename": source.filename})
        elif kind == "error":  # held, since the usage follows it
            self._error = self._error or provider_error({"error": part.error_text or part.error})
        elif kind == "abort":
            raise self._error or Truncated("the server aborted the reply")
        elif kind == "finish":
            self._usage = part.total_usage or part.usage or self._usage
            if self._error:
                raise self._error
            reason = self._endings.beside(part.finish_reason, part.raw_finish_reason) or self._reason
            done = self._endings.done(reason, calls=bool(self._unanswered))
            out += (
                ToolCallReady(id, self._names[id], None, unpack(raw)) for id, raw in self._arriving.items()
            )
            self._end(done, out)

    def _reset(self, out: list[Chunk]) -> None:
        text, reasoning, calls, self._approvals, sources = self._step
        del self._text[text:], self._reasoning[reasoning:]
        while len(self._names) > calls:
            id, _ = self._names.popitem()
            self._unanswered.discard(id)
            self._arriving.pop(id, None)
            self._given.pop(id, None)
        while len(self._sources) > sources:
            self._sources.popitem()
        self._aliases = {id: own for id, own in self._aliases.items() if own in self._names}
        self._error = self._reason = None
        out.append(Rewind(unpack(self._text), unpack(self._reasoning), tuple(self._names), self._approvals))

    def _read_arguments(self, part: _Part, out: list[Chunk]) -> None:
        id, delta = part.tool_call_id or part.id, part.input_text_delta or part.args_text_delta or part.delta
        if delta and not delta.isspace():
            self.events += 1
        if delta and id in self._arriving:
            self._arriving[id] += pack(delta)
            out.append(ToolCallDelta(id, delta))

    def _read_tool(self, part: _Part, out: list[Chunk]) -> None:
        kind = part.type
        wire_id = (part.tool_call or part).tool_call_id or part.id or new_call_id()
        id = self._aliases.get(wire_id, wire_id)
        args = part.args if part.input is None else part.input
        if kind in _CALLS and kind != "tool-input-error":
            if id in self._given:
                if self._given[id] == (part.tool_name, args):
                    return  # the same call, sent twice
                id = self._aliases[wire_id] = new_call_id()
            self._given[id] = part.tool_name, args
        if (kind in _STARTS or kind in _CALLS) and id not in self._names:
            self._names[id], self._arriving[id] = part.tool_name or "", bytearray()
            out.append(ToolCallStart(id, self._names[id], server=bool(part.provider_executed)))
            if not part.provider_executed:
                self._unanswered.add(id)
        if kind in _CALLS or kind in _RESULTS or kind in _FAILURES:
            self._arriving.pop(id, None)
        if kind in _CALLS:
            if kind == "tool-input-error" or part.invalid:
                out.append(
                    ToolCallReady(id, self._names[id], None, args if isinstance(args, str) else dumps(args))
                )
            else:
                out.append(ToolCallReady(id, self._names[id], {} if args is None else args))
        elif kind == "tool-approval-request":
            self._approvals += 1
            out.append(Approval(part.approval_id or id, self._names.get(id, ""), id))
        if kind in _RESULTS and part.preliminary:
            out.append(ToolProgress(id, part.output if isinstance(part.output, str) else dumps(part.output)))
        elif kind in _RESULTS:
            self._unanswered.discard(id)
            out.append(ToolResult(id, part.result if part.output is None else part.output))
        elif kind in _FAILURES or kind == "tool-input-error":
            self._unanswered.discard(id)
            error = "the call was denied" if kind == "tool-output-denied" else part.error_text or part.error
            out.append(ToolResult(id, error=error_text(error)))

    def _close(self, cut: bool, out: list[Chunk]) -> None:
        if self._error:
            raise self._error

    def _written(self) -> tuple[int, int]:
        """Of the present step, since each is a request of its own."""
        text, reasoning = self._step[:2]
        return len(self._text) - text + sum(map(len, self._arriving.values())), len(
            self._reasoning
        ) - reasoning

    def _count(self, usage: dict[str, Any]) -> Usage:
        return Usage(
            tokens(usage, "inputTokens") or tokens(usage, "promptTokens"),
            tokens(usage, "outputTokens") or tokens(usage, "completionTokens"),
            tokens(usage, "inputTokenDetails", "cacheReadTokens") or tokens(usage, "cachedInputTokens"),
            tokens(usage, "outputTokenDetails", "reasoningTokens") or tokens(usage, "reasoningTokens"),
            cache_write_tokens=tokens(usage, "inputTokenDetails", "cacheWriteTokens"),
            raw=usage,
        )


def _summed(total: dict[str, Any], step: dict[str, Any]) -> dict[str, Any]:
    """Two usage objects as one, with only their counts."""
    summed: dict[str, Any] = {}
    for key, value in (total | step).items():
        if key.endswith("Tokens"):
            summed[key] = tokens(total, key) + tokens(step, key)
        elif key.endswith("TokenDetails") and isinstance(value, dict):
            summed[key] = _summed(total.get(key) or {}, step.get(key) or {})
    return summed
