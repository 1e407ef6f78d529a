"""Gemini's generateContent. It has no end marker, and older models say `STOP` on every chunk."""

import re
from typing import Any

import msgspec

from ....chunks import Chunk, Native, Reasoning, Text, ToolCallReady, ToolCallStart, ToolResult, Usage
from ....errors import ProtocolError, ProviderError
from ....runtime.json import dumps
from ...calls import error_text, new_call_id
from ...decoder import Decoder, finished, tokens
from ...failures import provider_error
from ...values import Wire, pack, unpack

_FILTERED = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "LANGUAGE")
_REASONS = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    **{prefix + reason: "content_filter" for reason in _FILTERED for prefix in ("", "IMAGE_")},
}
_FAILURES = ("MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE", "UNEXPECTED_TOOL_CALL")
_PATH_STEP = re.compile(r"""\.([^.\[]+)|\[(\d+)\]|\['([^']*)'\]|\["([^"]*)"\]""")
_PLAIN_PARTS = frozenset(("text", "thought", "functionCall"))


class _Content(Wire):
    parts: list[dict[str, Any]] | None = None


class _Grounding(Wire, rename="camel"):
    grounding_chunks: list[dict[str, Any]] | None = None


class _Candidate(Wire, rename="camel"):
    index: int | None = 0
    content: _Content | None = None
    finish_reason: str | None = None
    finish_message: str | None = None
    grounding_metadata: _Grounding | None = None


class _Feedback(Wire, rename="camel"):
    block_reason: str | None = None


class _Event(Wire, rename="camel"):
    candidates: list[_Candidate] | None = None
    usage_metadata: dict[str, Any] | None = None
    prompt_feedback: _Feedback | None = None
    error: Any = None


class GeminiDecoder(Decoder):
    """Its `Native` holds the turn's parts."""

    __slots__ = ("_blocked", "_call", "_parts", "_reason", "_server_id", "_sparing")
    _shape = _Event
    _parse = msgspec.json.Decoder(_Event).decode

    def __init__(self, **limits: int) -> None:
        super().__init__(**limits)
        self._parts: list[dict[str, Any]] = []  # growing strings in these are bytearrays
        self._call: dict[str, Any] | None = None
        self._server_id = ""
        self._reason: str | None = None
        self._blocked = False
        self._sparing = False  # content came without a finish reason, so this stream does not repeat it

    def _handle(self, event: _Event, out: list[Chunk]) -> None:
        if (usage := event.usage_metadata) and ("promptTokenCount" in usage or "totalTokenCount" in usage):
            self._usage = usage
        if event.error:
            raise provider_error({"error": event.error})
        if event.prompt_feedback and (reason := event.prompt_feedback.block_reason):
            self.events += 1
            self._reason, self._blocked, self.complete = reason, True, True
        for candidate in event.candidates or ():
            if candidate.index:
                self.events += 1
                continue
            before = self.events
            for part in (candidate.content and candidate.content.parts) or ():
                self._read_part(part, out)
            if candidate.grounding_metadata:
                for grounding in candidate.grounding_metadata.grounding_chunks or ():
                    for source in grounding.values():
                        if isinstance(source, dict):
                            self._cite({"url": source.pop("uri", None), **source})
            if (reason := candidate.finish_reason) and reason != "FINISH_REASON_UNSPECIFIED":
                if reason in _FAILURES:
                    raise ProviderError(
                        candidate.finish_message or f"the model failed: {reason}", code=reason
                    )
                self.events += 1
                self.complete = reason != "STOP" or (self._sparing and self._reason is None)
                self._reason = reason
            elif self.events != before:
                self._sparing, self._reason, self.complete = True, None, False

    def _read_part(self, part: dict[str, Any], out: list[Chunk]) -> None:
        text = part.get("text")
        if text is None:
            self.events += bool(part)
            if "functionCall" in part:
                self._read_call(part, out)
            elif part:
                self._parts.append(part)
                self._read_server_tool(part, out)
            return
        thought, signed = part.get("thought"), "thoughtSignature" in part
        if not (text or signed):
            return
        self.events += 1
        kept = pack(text)
        if text:
            out.append(Reasoning(text) if thought else Text(text))
        last = self._parts[-1] if self._parts else {}
        # A signed part must go back as it came, never merged with another.
        if signed or "text" not in last or "thoughtSignature" in last or last.get("thought") != thought:
            self._parts.append({**part, "text": bytearray(kept)})
        else:
            last["text"] += kept

    def _read_call(self, part: dict[str, Any], out: list[Chunk]) -> None:
        given = part.pop("functionCall")
        if given.get("name"):
            self._ready(out)
            id, name = str(given.get("id") or new_call_id()), str(given["name"])
            self._call = {"id": id, "name": name, "args": {}}
            self._parts.append({"functionCall": self._call})
            out.append(ToolCallStart(id, name))
        if self._call is None:
            if given.get("partialArgs") or given.get("args"):
                raise ProtocolError("arguments came for a function call that never began")
            return
        next(kept for kept in reversed(self._parts) if "functionCall" in kept).update(part)
        self._call["args"].update(given.get("args") or {})
        for fragment in given.get("partialArgs") or ():
            _place(self._call["args"], fragment)
        if not given.get("willContinue"):
            self._ready(out)

    def _ready(self, out: list[Chunk], *, cut: bool = False) -> None:
        call, self._call = self._call, None
        if call is not None:
            args = call["args"] = _settled(call["args"])
            out.append(
                ToolCallReady(call["id"], call["name"], *((None, dumps(args)) if cut else (args, None)))
            )

    def _read_server_tool(self, part: dict[str, Any], out: list[Chunk]) -> None:
        if call := part.get("executableCode") or part.get("toolCall"):
            id = self._server_id = str(call.get("id") or new_call_id())
            name = str(call.get("toolType", "code_execution")).lower()
            args = call.get("args") or {key: call[key] for key in ("language", "code") if key in call}
            out += ToolCallStart(id, name, server=True), ToolCallReady(id, name, args)
        elif result := part.get("codeExecutionResult") or part.get("toolResponse"):
            id, output = (
                str(result.get("id") or self._server_id),
                result.get("output", result.get("response")),
            )
            if result.get("outcome", "OUTCOME_OK") == "OUTCOME_OK":
                out.append(ToolResult(id, output))
            else:
                out.append(ToolResult(id, error=error_text(output or result["outcome"])))

    def _close(self, cut: bool, out: list[Chunk]) -> None:
        if self._reason is None or (cut and not self.complete):
            return
        self._ready(out, cut=self._reason != "STOP")
        special = any(not _PLAIN_PARTS.issuperset(part) for part in self._parts)
        done = finished(
            self._reason,
            {self._reason: "content_filter"} if self._blocked else _REASONS,
            calls=any("functionCall" in part for part in self._parts),
            native=Native("gemini", _settled(self._parts)) if special else None,
        )
        self._end(done, out)

    def _count(self, usage: dict[str, Any]) -> Usage:
        thoughts = tokens(usage, "thoughtsTokenCount")
        return Usage(
            tokens(usage, "promptTokenCount") + tokens(usage, "toolUsePromptTokenCount"),
            tokens(usage, "candidatesTokenCount") + thoughts,
            tokens(usage, "cachedContentTokenCount"),
            thoughts,
            raw=usage,
        )


def _place(args: dict[str, Any], fragment: dict[str, Any]) -> None:
    """Put one of the `partialArgs` where its JSON path says."""
    path = [int(step[1]) if step[1] else "".join(step) for step in _PATH_STEP.findall(fragment["jsonPath"])]
    holder: Any = args
    for step, following in zip(path, [*path[1:], None], strict=True):
        if isinstance(holder, dict):
            holder.setdefault(step, None)
        elif step == len(holder):
            holder.append(None)
        if following is not None:
            if holder[step] is None:
                holder[step] = [] if isinstance(following, int) else {}
            holder = holder[step]
        elif "stringValue" in fragment:
            holder[step] = holder[step] or bytearray()
            holder[step] += pack(fragment["stringValue"])
        elif (value := fragment.get("numberValue", fragment.get("boolValue"))) is not None:
            holder[step] = int(value) if isinstance(value, float) and value.is_integer() else value


def _settled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _settled(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_settled(item) for item in value]
    return unpack(value) if isinstance(value, bytearray) else value
