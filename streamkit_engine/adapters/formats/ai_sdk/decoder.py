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
from ...decoder import Decoder, finished, tokens
from ...failures import provider_error
from ...values import KEEP_ALIVES, Wire, pack, unpack

REASONS = {
    **{
        same: same
        for same in ("stop", "length", "tool_calls", "refusal", "content_filter", "pause", "max_steps")
    },
    "tool-calls": "tool_calls",
    "content-filter": "content_filter",
    "unknown": "stop",
}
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
    usage: dict[str, Any] | None = None
    total_usage: dict[str, Any] | None = None


class AISDKDecoder(Decoder):
    __slots__ = ("_approvals", "_arriving", "_error", "_names", "_reasoning", "_step", "_text", "_unanswered")
    _shape = _Part
    _parse = msgspec.json.Decoder(_Part).decode
    _known = frozenset(
        (*_TEXT, *_REASONING, *_STARTS, *_DELTAS, *_CALLS, *_RESULTS, *_FAILURES, "error", "finish")
    )

    def __init__(self, **limits: int) -> None:
        super().__init__(**limits)
        self._text, self._reasoning = bytearray(), bytearray()
        self._names: dict[str, str] = {}
        self._arriving: dict[str, bytearray] = {}  # the arguments of calls that have not ended
        self._unanswered: set[str] = set()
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
                self.events += 1
                if kind in _TEXT:
                    self._text += pack(delta)
                    out.append(Text(delta))
                else:
                    self._reasoning += pack(delta)
                    out.append(Reasoning(delta))
        elif kind and kind not in KEEP_ALIVES:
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
        elif kind in ("finish-step", "step-finish") and part.usage:
            before = self._usage or {}
            self._usage = {
                key: tokens(before, key) + tokens(part.usage, key)
                for key in {**before, **part.usage}
                if key.endswith("Tokens")
            }
        elif kind in _SOURCES:
            source = part.source or part
            self._cite({"url": source.url, "title": source.title, "filename": source.filename})
        elif kind == "error":  # held, since the usage follows it
            self._error = self._error or provider_error({"error": part.error_text or part.error})
        elif kind == "abort":
            raise self._error or Truncated("the server aborted the reply")
        elif kind == "finish":
            self._usage = part.total_usage or part.usage or self._usage
            if self._error or part.finish_reason == "error":
                raise self._error or ProviderError("the reply finished with an error")
            out += (
                ToolCallReady(id, self._names[id], None, unpack(raw)) for id, raw in self._arriving.items()
            )
            self._end(finished(part.finish_reason, REASONS, calls=bool(self._unanswered)), out)

    def _reset(self, out: list[Chunk]) -> None:
        text, reasoning, calls, self._approvals, sources = self._step
        del self._text[text:], self._reasoning[reasoning:]
        while len(self._names) > calls:
            id, _ = self._names.popitem()
            self._unanswered.discard(id)
            self._arriving.pop(id, None)
        while len(self._sources) > sources:
            self._sources.popitem()
        self._error = None
        out.append(Rewind(unpack(self._text), unpack(self._reasoning), tuple(self._names), self._approvals))

    def _read_tool(self, part: _Part, out: list[Chunk]) -> None:
        kind = part.type
        id = (part.tool_call or part).tool_call_id or part.id or new_call_id()
        if (kind in _STARTS or kind in _CALLS) and id not in self._names:
            self._names[id], self._arriving[id] = part.tool_name or "", bytearray()
            out.append(ToolCallStart(id, self._names[id], server=bool(part.provider_executed)))
            if not part.provider_executed:
                self._unanswered.add(id)
        if kind in _CALLS or kind in _RESULTS or kind in _FAILURES:
            self._arriving.pop(id, None)
        if kind in _DELTAS:
            if delta := part.input_text_delta or part.args_text_delta or part.delta:
                if id in self._arriving:
                    self._arriving[id] += pack(delta)
                out.append(ToolCallDelta(id, delta))
        elif kind in _CALLS:
            args = part.args if part.input is None else part.input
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

    def _count(self, usage: dict[str, Any]) -> Usage:
        return Usage(
            tokens(usage, "inputTokens") or tokens(usage, "promptTokens"),
            tokens(usage, "outputTokens") or tokens(usage, "completionTokens"),
            tokens(usage, "inputTokenDetails", "cacheReadTokens") or tokens(usage, "cachedInputTokens"),
            tokens(usage, "outputTokenDetails", "reasoningTokens") or tokens(usage, "reasoningTokens"),
            raw=usage,
        )
