"""Anthropic Messages. Blocks are told apart by index, since their deltas may interleave."""

from typing import Any

import msgspec

from ....chunks import Chunk, Native, Reasoning, Text, ToolCallReady, ToolCallStart, ToolResult, Usage
from ....errors import ProtocolError
from ....runtime.json import dumps
from ...calls import Calls, OpenCall, error_text
from ...decoder import Decoder
from ...endings import SUCCESSES
from ...failures import provider_error
from ...values import KEEP_ALIVES, Wire, as_text, pack, tokens, unpack

_HELPER_EVENTS = ("text", "input_json", "citation", "thinking", "signature", "compaction")


class _Delta(Wire):
    type: str = ""
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    estimated_tokens: int | None = None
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
    __slots__ = ("call", "fields", "open", "repeated", "text")

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        self.text = bytearray()
        self.call: OpenCall | None = None
        self.open = True
        self.repeated = False  # it is a call that came a second time


def server_result(block: dict[str, Any]) -> ToolResult:
    """The result in a block that has a `tool_use_id`."""
    id, content = str(block["tool_use_id"]), block.get("content")
    if isinstance(content, dict) and str(content.get("type")).endswith("_error"):
        return ToolResult(id, error=error_text(content.get("error_code") or content))
    return ToolResult(id, error=error_text(content)) if block.get("is_error") else ToolResult(id, content)


class AnthropicDecoder(Decoder):
    """Decodes Anthropic Messages. It takes the options of `Decoder`.

    Its `Native` holds the turn's content blocks.
    """

    __slots__ = ("_at", "_blocks", "_calls", "_message_id", "_reason", "_refusal", "_undecided")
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

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._blocks: list[_Block] = []
        self._at: dict[int, _Block] = {}  # the latest at each index
        self._calls = Calls()
        self._message_id: str | None = None
        self._reason: str | None = None
        self._refusal: str | None = None
        # A call whose arguments are empty or broken: only what follows tells whether the token limit cut it.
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
            if block := self._at.get(event.index):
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
            failed = self._endings.meaning(self._reason) not in SUCCESSES
            self.complete = failed or not any(block.open for block in self._blocks)
        return None

    def _begin(self, message: _Message, out: list[Chunk]) -> None:
        if self._blocks and message.id != self._message_id:
            raise ProtocolError("a second message began before the first had ended")
        self._message_id = message.id
        self._note(message, message.usage)
        for index, fields in enumerate(message.content or ()):
            if index not in self._at:
                self._stop(self._start(index, fields, out), out)

    def _note(self, news: _Message | _Delta, usage: dict[str, Any] | None) -> None:
        self._reason = self._endings.graver(self._reason, news.stop_reason)
        explanation = (news.stop_details or {}).get("explanation")
        if explanation and self._endings.meaning(self._reason) == "refusal":
            self._refusal = str(explanation)
        if usage:
            self._usage = (self._usage or {}) | {key: n for key, n in usage.items() if n is not None}

    def _start(self, index: int, fields: dict[str, Any] | None, out: list[Chunk]) -> _Block:
        if fields is None or not self._is_free(index, fields["type"]):
            raise ProtocolError(f"block {index} began twice, or without content")
        self._decide(out)
        block = self._at[index] = _Block(fields)
        self._blocks.append(block)
        kind = fields["type"]
        if kind in ("text", "thinking"):
            text = "" if fields.get(kind) is None else as_text(fields[kind])
            block.text += pack(text)
            if text and kind == "text":
                self._say(text, out)
            elif text:
                out.append(Reasoning(text))
            for citation in fields.get("citations") or ():
                self._cite(citation)
        elif kind.endswith("tool_use"):
            block.call = OpenCall(str(fields.get("id") or ""), str(fields["name"]))
            if kind == "tool_use":
                self._calls.begin(block.call, out)
            else:
                out.append(ToolCallStart(block.call.id, block.call.name, server=True))
            fields["id"] = block.call.id
        elif "tool_use_id" in fields:
            out.append(server_result(fields))
        return block

    def _is_free(self, index: int, kind: str) -> bool:
        """Some gateways give every block one index. But text that begins again may be a reply that does."""
        earlier = self._at.get(index)
        if earlier is None:
            return True
        follows = earlier is self._blocks[-1] and not earlier.open
        return follows and (kind == "tool_use" or all(block.fields["type"] != kind for block in self._blocks))

    def _extend(self, event: _Event, out: list[Chunk]) -> None:
        delta = event.delta
        if delta is None:
            raise ProtocolError("a content_block_delta event has no delta")
        block = self._at.get(event.index)
        if block is None:
            if delta.partial_json:
                raise ProtocolError(f"arguments came for block {event.index}, which never began")
            block = self._start(event.index, {"type": "thinking" if delta.thinking else "text"}, out)
        if text := delta.text:
            block.text += text.encode("utf-8", "surrogatepass")
            if self._verbatim:
                out.append(Text(text))
            else:
                self._say(text, out)
        elif text := delta.thinking:
            block.text += text.encode("utf-8", "surrogatepass")
            out.append(Reasoning(text))
        elif (text := delta.partial_json) and block.call:
            block.call.add(text, out)
        else:
            self.events += self._read_rare(delta, block)
            return
        if not text.isspace():
            self.events += 1

    def _read_rare(self, delta: _Delta, block: _Block) -> bool:
        """Says whether the delta was progress."""
        if delta.signature:
            block.fields["signature"] = delta.signature
        elif delta.citation:
            block.fields["citations"] = citations = block.fields.get("citations") or []
            citations.append(delta.citation)
            self._cite(delta.citation)
        elif delta.type == "compaction_delta":
            block.fields["content"] = delta.content
            if delta.encrypted_content:
                block.fields["encrypted_content"] = delta.encrypted_content
        elif delta.type == "text_delta" and delta.text is None:
            raise ProtocolError("a text_delta has no text")
        elif delta.type in ("", "text_delta", "thinking_delta", "input_json_delta"):
            return bool(delta.estimated_tokens)  # all that is shown of thinking that is withheld
        return True

    @property
    def _stopped_short(self) -> bool:
        meaning = self._endings.meaning(self._reason)
        return meaning not in ("tool_calls", "stop", "pause") or self._reason == "stop_sequence"

    def _stop(self, block: _Block, out: list[Chunk]) -> None:
        if block.open and block.call:
            self._decide(out)
            ready = self._arguments(block, block.call, cut=bool(block.call.arguments) or self._stopped_short)
            if ready.args is not None and (block.call.arguments or block.fields.get("input")):
                self._give(block, block.call, ready, out)
            else:
                self._undecided = block
        block.open = False

    def _decide(self, out: list[Chunk], *, cut: bool = False) -> None:
        block, self._undecided = self._undecided, None
        if block and block.call:
            self._give(block, block.call, self._arguments(block, block.call, cut=cut), out)

    def _arguments(self, block: _Block, call: OpenCall, *, cut: bool) -> ToolCallReady:
        given = block.fields.get("input")
        if call.arguments or not given:
            return call.ready(cut=cut)
        # In a reply that is not streamed, a cut call holds the fields that were written so far.
        return ToolCallReady(call.id, call.name, *((None, dumps(given)) if cut else (given, None)))

    def _give(self, block: _Block, call: OpenCall, ready: ToolCallReady, out: list[Chunk]) -> None:
        if call.arguments or not block.fields.get("input"):
            block.fields["input"] = ready.args or {}
        if block.fields["type"] == "tool_use":
            block.repeated = not self._calls.end(call, ready, out)
        else:
            out.append(ready)

    def _stop_message(self, out: list[Chunk]) -> None:
        self._endings.judge(self._reason)
        for block in self._blocks:
            if block.open and not self._reason:  # a gateway closed a stream that was cut
                raise self._truncated()
            self._stop(block, out)
        self._decide(out, cut=self._stopped_short)
        content = []
        for block in self._blocks:
            kind = block.fields["type"]
            if kind in ("text", "thinking"):
                block.fields[kind] = unpack(block.text)
            if (kind != "text" or block.text) and not block.repeated:  # the API refuses an empty text block
                content.append(block.fields)
        special = any(
            fields["type"] not in ("text", "tool_use") or (fields.get("caller") or {}).get("tool_id")
            for fields in content
        )
        calls = any(fields["type"] == "tool_use" for fields in content)
        native = Native("anthropic", content) if special else None
        self._end(self._endings.done(self._reason, calls=calls, refusal=self._refusal, native=native), out)

    def _close(self, cut: bool, out: list[Chunk]) -> None:
        if self.complete:
            self._stop_message(out)

    def _written(self) -> tuple[int, int]:
        thinking = sum(len(block.text) for block in self._blocks if block.fields["type"] == "thinking")
        everything = sum(block.call.size if block.call else len(block.text) for block in self._blocks)
        return everything - thinking, thinking

    def _count(self, usage: dict[str, Any]) -> Usage:
        cached, written = (
            tokens(usage, "cache_read_input_tokens"),
            tokens(usage, "cache_creation_input_tokens"),
        )
        prompt, output = tokens(usage, "input_tokens") + cached + written, tokens(usage, "output_tokens")
        thinking = tokens(usage, "output_tokens_details", "thinking_tokens")
        return Usage(prompt, output, cached, thinking, cache_write_tokens=written, raw=usage)
