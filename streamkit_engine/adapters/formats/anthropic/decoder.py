"""Anthropic Messages. Blocks are told apart by index, since their deltas may interleave."""

from typing import Any

import msgspec

from ....chunks import Chunk, Native, Reasoning, Text, ToolCallReady, ToolCallStart, ToolResult, Usage
from ....errors import ProtocolError
from ....runtime.json import dumps
from ...calls import OpenCall, error_text
from ...decoder import Decoder, finished, tokens
from ...failures import provider_error
from ...values import KEEP_ALIVES, Wire, pack, unpack

_REASONS = {
    **dict.fromkeys(("end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("pause_turn", "compaction"), "pause"),
    "tool_use": "tool_calls",
    "refusal": "refusal",
}
_HELPER_EVENTS = ("text", "input_json", "citation", "thinking", "signature", "compaction")


class _Delta(Wire):
    type: str = ""
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    citation: dict[str, Any] | None = None
    content: Any = None
    encrypted_content: str | None = None
    stop_reason: str | None = None
    stop_details: dict[str, Any] | None = None


class _Message(Wire):
    id: str | None = None
    content: list[dict[str, Any]] | None = None
    stop_reason: str | None = None
    stop_details: dict[str, Any] | None = None
    usage: dict[str, Any] | None = None


class _Event(_Message):
    type: str = ""
    index: int = 0
    delta: _Delta | None = None
    content_block: dict[str, Any] | None = None
    message: _Message | str | None = None
    error: Any = None


class _Block:
    __slots__ = ("call", "fields", "open", "text")

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        self.text = bytearray()
        self.call: OpenCall | None = None
        self.open = True


def server_result(block: dict[str, Any]) -> ToolResult:
    """The result in a block that has a `tool_use_id`."""
    id, content = str(block["tool_use_id"]), block.get("content")
    if isinstance(content, dict) and str(content.get("type")).endswith("_error"):
        return ToolResult(id, error=error_text(content.get("error_code") or content))
    return ToolResult(id, error=error_text(content)) if block.get("is_error") else ToolResult(id, content)


class AnthropicDecoder(Decoder):
    """Its `Native` holds the turn's content blocks."""

    __slots__ = ("_blocks", "_message_id", "_reason", "_refusal", "_undecided")
    _shape = _Event
    _parse = msgspec.json.Decoder(_Event).decode
    _known = (
        "message_start",
        "message_delta",
        "content_block_start",
        "content_block_delta",
        "content_block_stop",
        "error",
    )

    def __init__(self, **limits: int) -> None:
        super().__init__(**limits)
        self._blocks: dict[int, _Block] = {}
        self._message_id: str | None = None
        self._reason: str | None = None
        self._refusal: str | None = None
        # A call without streamed arguments: only what follows tells whether the token limit cut it.
        self._undecided: _Block | None = None

    def _unwrap(self, event: object) -> object:
        return None if getattr(event, "type", None) in _HELPER_EVENTS else event

    def _handle(self, event: _Event, out: list[Chunk]) -> None:
        kind = event.type
        if kind == "content_block_delta":
            return self._extend(event, out)
        if kind == "error" or event.error:
            raise provider_error({"error": event.error or event.message})
        if not kind or kind in KEEP_ALIVES:
            return None
        self.events += 1
        if kind == "content_block_start":
            self._start(event.index, event.content_block, out)
        elif kind == "content_block_stop":
            if block := self._blocks.get(event.index):
                self._stop(block, out)
        elif kind == "message_start" and isinstance(event.message, _Message):
            self._begin(event.message, out)
        elif kind == "message_delta":
            self._note(event.delta or _Delta(), event.usage)
        elif kind == "message":
            self._begin(event, out)
        elif kind == "message_stop":
            return self._stop_message(out)
        if self._reason:
            self.complete = not any(block.open for block in self._blocks.values())
        return None

    def _begin(self, message: _Message, out: list[Chunk]) -> None:
        if self._blocks and message.id != self._message_id:
            raise ProtocolError("a second message began before the first had ended")
        self._message_id = message.id
        self._note(message, message.usage)
        for index, fields in enumerate(message.content or ()):
            if index not in self._blocks:
                self._stop(self._start(index, fields, out), out)

    def _note(self, news: _Message | _Delta, usage: dict[str, Any] | None) -> None:
        self._reason = news.stop_reason or self._reason
        if self._reason == "refusal" and (explanation := (news.stop_details or {}).get("explanation")):
            self._refusal = str(explanation)
        if usage:
            self._usage = (self._usage or {}) | {key: n for key, n in usage.items() if n is not None}

    def _start(self, index: int, fields: dict[str, Any] | None, out: list[Chunk]) -> _Block:
        if fields is None or index in self._blocks:
            raise ProtocolError(f"block {index} began twice, or without content")
        self._decide(out)
        block = self._blocks[index] = _Block(fields)
        kind = fields["type"]
        if kind in ("text", "thinking"):
            if text := fields.get(kind):
                block.text += pack(text)
                out.append(Text(text) if kind == "text" else Reasoning(text))
            for citation in fields.get("citations") or ():
                self._cite(citation)
        elif kind.endswith("tool_use"):
            block.call = OpenCall(str(fields.get("id") or ""), str(fields["name"]))
            fields["id"] = block.call.id
            out.append(ToolCallStart(block.call.id, block.call.name, server=kind != "tool_use"))
        elif "tool_use_id" in fields:
            out.append(server_result(fields))
        return block

    def _extend(self, event: _Event, out: list[Chunk]) -> None:
        delta = event.delta
        if delta is None:
            raise ProtocolError("a content_block_delta event has no delta")
        block = self._blocks.get(event.index)
        if block is None:
            if delta.partial_json:
                raise ProtocolError(f"arguments came for block {event.index}, which never began")
            block = self._start(event.index, {"type": "thinking" if delta.thinking else "text"}, out)
        if text := delta.text:
            block.text += pack(text)
            out.append(Text(text))
        elif text := delta.thinking:
            block.text += pack(text)
            out.append(Reasoning(text))
        elif delta.partial_json and block.call:
            block.call.add(delta.partial_json, out)
        elif delta.signature:
            block.fields["signature"] = delta.signature
        elif delta.citation:
            block.fields["citations"] = citations = block.fields.get("citations") or []
            citations.append(delta.citation)
            self._cite(delta.citation)
        elif delta.type == "compaction_delta":
            block.fields["content"] = delta.content
            if delta.encrypted_content:
                block.fields["encrypted_content"] = delta.encrypted_content
        elif delta.type == "text_delta":
            if delta.text is None:
                raise ProtocolError("a text_delta has no text")
            return
        self.events += 1

    @property
    def _stopped_short(self) -> bool:
        return self._reason not in ("tool_use", "end_turn", "pause_turn", None)

    def _stop(self, block: _Block, out: list[Chunk]) -> None:
        if block.open and block.call:
            self._decide(out)
            self._undecided = block
            if block.call.arguments or (block.fields.get("input") and not self._stopped_short):
                self._decide(out)
        block.open = False

    def _decide(self, out: list[Chunk], *, cut: bool = False) -> None:
        block, self._undecided = self._undecided, None
        if block is None or (call := block.call) is None:
            return
        if not call.arguments and (given := block.fields.get("input")):
            # In a reply that is not streamed, a cut call holds the fields that were written so far.
            out.append(ToolCallReady(call.id, call.name, *((None, dumps(given)) if cut else (given, None))))
        else:
            out.append(ready := call.ready(cut=cut))
            block.fields["input"] = ready.args or {}

    def _stop_message(self, out: list[Chunk]) -> None:
        for block in self._blocks.values():
            if block.open and not self._reason:  # a gateway closed a stream that was cut
                raise self._truncated()
            self._stop(block, out)
        self._decide(out, cut=self._stopped_short)
        content = []
        for block in self._blocks.values():
            kind = block.fields["type"]
            if kind in ("text", "thinking"):
                block.fields[kind] = unpack(block.text)
            if kind != "text" or block.text:  # the API refuses an empty text block
                content.append(block.fields)
        special = any(
            fields["type"] not in ("text", "tool_use") or (fields.get("caller") or {}).get("tool_id")
            for fields in content
        )
        calls = any(fields["type"] == "tool_use" for fields in content)
        native = Native("anthropic", content) if special else None
        self._end(finished(self._reason, _REASONS, calls=calls, refusal=self._refusal, native=native), out)

    def _close(self, cut: bool, out: list[Chunk]) -> None:
        if self.complete:
            self._stop_message(out)

    def _count(self, usage: dict[str, Any]) -> Usage:
        cached = tokens(usage, "cache_read_input_tokens")
        prompt = tokens(usage, "input_tokens") + cached + tokens(usage, "cache_creation_input_tokens")
        thinking = tokens(usage, "output_tokens_details", "thinking_tokens")
        return Usage(prompt, tokens(usage, "output_tokens"), cached, thinking, raw=usage)
