"""Chunks as the parts of an AI SDK UI message stream. No I/O.

A message is one step, so that `reset-step` clears all of it and any rewind can be drawn again.
"""

from collections.abc import Sequence
from typing import Any

from ..chunks import (
    Approval,
    Chunk,
    Citation,
    Diff,
    Done,
    Error,
    Reasoning,
    Rewind,
    Text,
    ToolCallDelta,
    ToolCallReady,
    ToolCallStart,
    ToolResult,
)
from ..state import StreamState

Part = dict[str, Any]

REWOUND = "rewound: a retry changed this answer; call resumeStream() to load it again"
_FINISH_REASONS = {
    "stop": "stop",
    "length": "length",
    "tool_calls": "tool-calls",
    "content_filter": "content-filter",
    "refusal": "content-filter",
}
# Besides text and reasoning, only these have a part. Any other kind of chunk is passed over.
_DRAWN_WHOLE = (ToolCallStart, ToolCallDelta, ToolCallReady, ToolResult, Approval, Diff, Citation)
# Or the client would run the tool itself, and send its result as a new request.
_NOT_THE_CLIENTS = {"providerExecuted": True}


class UIMessage:
    """What one client has on screen."""

    def __init__(self, *, can_reset: bool) -> None:
        self.spoiled = False
        """It shows something that was taken back, and has been told to reload."""
        self._can_reset = can_reset
        self._state = StreamState()
        self._parts: list[Part] = []
        self._open: str | None = None
        self._numbered = 0
        self._calls: set[str] = set()

    def add(self, chunks: Sequence[Chunk]) -> list[Part]:
        shown = self._state.replay() if any(type(chunk) is Rewind for chunk in chunks) else None
        self._state.apply(chunks)
        news = chunks if shown is None else _growth(shown, self._state.replay())
        if news is None:
            if not self._can_reset:
                self.spoiled = True
                return [{"type": "error", "errorText": REWOUND}]
            self._parts.append({"type": "reset-step"})
            self._open, news = None, self._state.replay()
            self._calls.clear()
        for chunk in news:
            self._draw(chunk)
        parts, self._parts = self._parts, []
        return parts

    def end(self, ending: Done | Error) -> list[Part]:
        if type(ending) is Done and ending.refusal and not self._state.text:
            self._write("text", ending.refusal)
        self._close()
        if isinstance(ending, Done):
            reason = _FINISH_REASONS.get(ending.finish_reason or "", "other")
            return [*self._parts, {"type": "finish-step"}, {"type": "finish", "finishReason": reason}]
        # `useChat` ignores `abort`, and would call the message ready.
        aborted = [{"type": "abort"}] if ending.kind == "Aborted" else []
        return [*self._parts, *aborted, {"type": "error", "errorText": str(ending.exception())}]

    def _draw(self, chunk: Chunk) -> None:
        match chunk:
            case Text(delta):
                self._write("text", delta)
            case Reasoning(delta):
                self._write("reasoning", delta)
            case ToolCallStart(id, name):
                self._begin_call("tool-input-start", id, toolName=name)
            case ToolCallDelta(id, delta) if id in self._calls:
                self._parts.append({"type": "tool-input-delta", "toolCallId": id, "inputTextDelta": delta})
            case ToolCallReady(id, name, None, raw_args):
                problem = "the arguments are not valid JSON"
                self._begin_call("tool-input-error", id, toolName=name, input=raw_args, errorText=problem)
            case ToolCallReady(id, name, args):
                self._begin_call("tool-input-available", id, toolName=name, input=args)
            case ToolResult(id, result, None) if id in self._calls:
                self._parts.append({"type": "tool-output-available", "toolCallId": id, "output": result})
            case ToolResult(id, _, error) if id in self._calls:
                self._parts.append({"type": "tool-output-error", "toolCallId": id, "errorText": error})
            case Approval(id, _, call) if call in self._calls:
                self._parts.append({"type": "tool-approval-request", "approvalId": id, "toolCallId": call})
            case Approval() | Diff():
                self._parts.append({"type": f"data-{type(chunk).__name__.lower()}", "data": chunk})
            case Citation(sources):
                self._parts += [self._source(source) for source in sources]

    def _write(self, kind: str, delta: str) -> None:
        if self._open != kind:
            self._close()
            self._open, self._numbered = kind, self._numbered + 1
            self._parts.append({"type": f"{kind}-start", "id": str(self._numbered)})
        self._parts.append({"type": f"{kind}-delta", "id": str(self._numbered), "delta": delta})

    def _close(self) -> None:
        if self._open:
            self._parts.append({"type": f"{self._open}-end", "id": str(self._numbered)})
            self._open = None

    def _begin_call(self, kind: str, id: str, **fields: Any) -> None:
        self._close()
        self._calls.add(id)
        self._parts.append({"type": kind, "toolCallId": id, **fields, **_NOT_THE_CLIENTS})

    def _source(self, source: dict[str, Any]) -> Part:
        url, title = source.get("url"), str(source.get("title") or "")
        if isinstance(url, str) and url.startswith(("https://", "http://")):  # pages make links of these
            return {"type": "source-url", "sourceId": url, "url": url, "title": title}
        return {"type": "source-document", "sourceId": title, "mediaType": "text/plain", "title": title}


def _growth(shown: list[Chunk], wanted: list[Chunk]) -> list[Chunk] | None:
    """What turns one replay into another by adding alone, if that can be done.

    It often can: a journal that has folded entries sends a rewind that takes nothing back.
    """
    added: list[Chunk] = []
    for kind in (Reasoning, Text):
        old, new = (
            "".join(chunk.delta for chunk in each if isinstance(chunk, kind)) for each in (shown, wanted)
        )
        if not new.startswith(old):
            return None
        added += [kind(new[len(old) :])] if new != old else []
    old_rest, new_rest = (
        [chunk for chunk in each if isinstance(chunk, _DRAWN_WHOLE)] for each in (shown, wanted)
    )
    kept = 0  # replays keep their order, so one pass finds the old among the new
    for chunk in new_rest:
        if kept < len(old_rest) and chunk == old_rest[kept]:
            kept += 1
        else:
            added.append(chunk)
    return added if kept == len(old_rest) else None
