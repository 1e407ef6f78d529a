"""OpenAI Chat Completions, and the many servers that imitate it. Only the first choice is read."""

import re
from typing import Any

import msgspec

from ....chunks import Chunk, Native, Reasoning, Text, ToolCallReady, ToolCallStart, ToolResult, Usage
from ....errors import ProtocolError, ProviderError
from ....runtime.json import dumps
from ...calls import OpenCall, new_call_id, parse_arguments
from ...decoder import Decoder, finished, tokens
from ...failures import provider_error
from ...values import Wire, pack, unpack

_REASONS = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "model_length"), "length"),
    **dict.fromkeys(("tool_calls", "function_call", "tool_use"), "tool_calls"),
    "content_filter": "content_filter",
    "refusal": "refusal",
}
_FAILURES = frozenset(("error", "abort", "network_error", "insufficient_system_resource"))
_ESCAPE = re.compile(rb"\\.", re.DOTALL)


class _Function(Wire):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None


class _Fragment(Wire):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    custom: _Function | None = None
    extra_content: Any = None


class _Part(Wire):
    text: str | None = None
    thinking: "str | list[_Part] | None" = None


class _Executed(Wire):
    index: int = 0
    type: str = ""
    name: str | None = None
    arguments: str | None = None
    output: Any = None


class _Delta(Wire):
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Fragment] | None = None
    refusal: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    extra_content: Any = None
    function_call: _Function | None = None
    annotations: list[dict[str, Any]] | None = None
    executed_tools: list[_Executed] | None = None

    def says_something(self) -> bool:
        functions = [self.function_call, *(each.function or each.custom for each in self.tool_calls or ())]
        texts = self.content, self.reasoning_content, self.reasoning, self.refusal
        return any(texts) or any(each and (each.name or each.arguments or each.input) for each in functions)


_NOTHING = _Delta()


class _Choice(Wire):
    index: int | None = 0
    delta: _Delta | None = None
    finish_reason: str | None = None
    message: _Delta | None = None
    text: str | None = None
    error: Any = None


class _Groq(Wire):
    usage: dict[str, Any] | None = None
    error: Any = None


class _Event(Wire):
    choices: list[_Choice] | None = None
    usage: dict[str, Any] | None = None
    error: Any = None
    message: Any = None
    citations: Any = None
    x_groq: _Groq | None = None


class _Call(OpenCall):
    __slots__ = ("_quotes", "_scanned", "custom", "named_again", "wire_id")

    def __init__(self, id: str | None, name: str, fragment: _Fragment) -> None:
        super().__init__(id, name)
        self.wire_id = fragment.id
        self.custom = fragment.custom is not None
        self.named_again = False
        self._quotes = self._scanned = 0

    def ends_before(self, delta: str) -> bool:
        """Whether `delta` opens a second object, which is all that tells two calls without ids apart."""
        if not (delta.lstrip().startswith("{") and self.arguments[-16:].rstrip().endswith(b"}")):
            return False
        self._quotes += _ESCAPE.sub(b"", self.arguments[self._scanned :]).count(b'"')
        self._scanned = len(self.arguments)
        return self._quotes % 2 == 0


class OpenAIDecoder(Decoder):
    """Its `Native` holds only the fields that must be added to the assistant's message."""

    __slots__ = (
        "_by_key",
        "_calls",
        "_details",
        "_extras",
        "_reason",
        "_reasoning",
        "_refusal",
        "_repeats",
        "_text_length",
        "_usage_at",
        "_whole",
    )
    _shape = _Event
    _parse = msgspec.json.Decoder(_Event).decode

    def __init__(self, **limits: int) -> None:
        super().__init__(**limits)
        self._reason: str | None = None
        self._repeats = False  # a finish reason came with the first text, or more came after one
        self._text_length = 0
        self._whole = False  # a message came in place of deltas
        self._usage_at = -1  # `events` when a closing usage report came
        self._calls: dict[str, _Call] = {}
        self._by_key: dict[object, Any] = {}
        self._reasoning = bytearray()
        self._refusal = bytearray()
        self._details: list[dict[str, Any]] = []
        self._extras: dict[str, Any] = {}

    def _unwrap(self, event: Any) -> object:
        # `chat.completions.stream()` wraps each chunk, and follows it with events derived from it.
        kind = getattr(event, "__dict__", {}).get("type")
        if kind is None or hasattr(event, "choices"):
            return event
        return event.chunk if kind == "chunk" else None

    def _handle(self, event: _Event, out: list[Chunk]) -> None:
        before = self.events
        for choice in event.choices or ():
            delta = choice.delta
            if choice.index:
                self.events += bool(choice.text) or delta not in (None, _NOTHING)
                continue
            if delta is None:
                delta = self._read_message(choice)
            if delta.reasoning_content or delta.reasoning or delta.reasoning_details:
                self._think(delta, out)
            if content := delta.content or choice.text:
                self.events += 1
                self._text_length += len(content)
                if type(content) is str:
                    out.append(Text(content))
                else:
                    _read_parts(content, Text, out)
            if (
                delta.tool_calls
                or delta.refusal
                or delta.extra_content
                or delta.function_call
                or delta.annotations
                or delta.executed_tools
            ):
                self._read_rare(delta, delta is choice.message, out)
            if choice.error:
                event.error = choice.error
            if choice.finish_reason or self._reason:
                self._read_reason(choice, delta, not before)
        if event.usage or event.error or event.x_groq or event.citations or event.message:
            self._read_envelope(event, before)

    def _read_message(self, choice: _Choice) -> _Delta:
        """A whole message in place of a delta. After deltas, only the parts that they lacked count."""
        if (message := choice.message) is None:
            return _NOTHING
        if self._whole:
            raise ProtocolError("several events hold a whole `message` in place of a `delta`")
        if not self.events:
            self._whole = message.says_something()
            self.complete = bool(self._body)  # in a stream, only a finish reason says that no more follows
            return message
        if isinstance(message.content, str) and 0 < self._text_length < len(message.content.strip()):
            raise ProtocolError("the closing `message` holds more text than the deltas did")
        choice.message = _Delta(
            content=None if self._text_length else message.content,
            tool_calls=None if self._calls else message.tool_calls,
        )
        return choice.message

    def _read_reason(self, choice: _Choice, delta: _Delta, first: bool) -> None:
        """Some servers put a finish reason on every event. Then only a clean end shows which was the last."""
        if self._reason in _FAILURES:
            return
        if (self._reason or (first and not self._whole)) and (choice.text or delta.says_something()):
            self._reason, self._repeats, self.complete = None, True, False
        reason = choice.finish_reason
        # Gateways close with a `stop` of their own, which must not hide a `length`.
        if reason and reason != self._reason and not (self._reason and _REASONS.get(reason) == "stop"):
            self.events += 1
            self._reason = reason
            self.complete = not (self._repeats or reason in _FAILURES)

    def _read_envelope(self, event: _Event, before: int) -> None:
        groq = event.x_groq or _Groq()
        if usage := event.usage or groq.usage:
            # Some servers report usage on every chunk, and then it is no sign of the end.
            closing = before == self.events or (before and not self._usage)
            if usage != self._usage and tokens(usage, "completion_tokens"):
                self.events += before == self.events
                self._usage_at = self.events if closing else -1
            self._usage = usage
        if error := event.error or groq.error:
            raise provider_error({"error": error})
        if isinstance(event.message, str) and event.choices is None and self._head is None:
            raise provider_error({"message": event.message})
        if isinstance(event.citations, list):
            for citation in event.citations:
                self._cite(citation if isinstance(citation, dict) else {"url": citation})

    def _think(self, delta: _Delta, out: list[Chunk]) -> None:
        self.events += 1
        details = delta.reasoning_details or ()
        text = delta.reasoning_content or delta.reasoning
        if text := text or "".join(item.get("text") or item.get("summary") or "" for item in details):
            out.append(Reasoning(text))
            if delta.reasoning_content:
                self._reasoning += pack(text)
        for detail in details:
            self._keep_detail(detail)

    def _keep_detail(self, detail: dict[str, Any]) -> None:
        """Join OpenRouter's fragments, since a signature covers the whole text of its block."""
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(str(detail.get("type")))
        if field is None:
            self._details.append(detail)
            return
        last = self._details[-1] if self._details else {}
        text = detail.pop(field, None) or ""
        same = all(last.get(key) == detail.get(key) for key in ("type", "index"))
        if not same or (text and last.get("signature")):
            self._details.append(last := {**detail, field: bytearray()})
        last[field] += pack(text)
        last.update({key: value for key, value in detail.items() if value})

    def _read_rare(self, delta: _Delta, whole: bool, out: list[Chunk]) -> None:
        self.events += 1
        for position, fragment in enumerate(delta.tool_calls or ()):
            if whole:
                fragment.index = position
            self._read_fragment(fragment, out)
        if delta.function_call and not delta.tool_calls:
            self._read_fragment(_Fragment(function=delta.function_call), out)
        if delta.refusal:
            self._refusal += pack(delta.refusal)
        if delta.extra_content:
            self._extras["extra_content"] = delta.extra_content
        for annotation in delta.annotations or ():
            if isinstance(cited := annotation.get("url_citation"), dict):
                self._cite(cited)
        for tool in delta.executed_tools or ():
            key = ("executed", tool.index)
            if key not in self._by_key:
                id, name = self._by_key.setdefault(key, new_call_id()), tool.name or tool.type
                args, raw_args = parse_arguments(tool.arguments or "")
                out += ToolCallStart(id, name, server=True), ToolCallReady(id, name, args, raw_args)
            if tool.output is not None:
                out.append(ToolResult(self._by_key[key], tool.output))

    def _read_fragment(self, fragment: _Fragment, out: list[Chunk]) -> None:
        function = fragment.function or fragment.custom or _Function()
        name = function.name or ""
        arguments = function.input or function.arguments or ""
        delta = arguments if isinstance(arguments, str) else dumps(arguments)
        call = self._continued(fragment, name, delta)
        if call is None:
            if not (name or delta or fragment.id):
                return
            if not name and (earlier := self._by_key.get(fragment.index)):
                name = earlier.name
            call = _Call(None if fragment.id in self._calls else fragment.id, name, fragment)
            self._calls[call.id] = call
            out.append(ToolCallStart(call.id, name))
        elif name and name != call.name:
            call.name += name
        self._by_key[None] = self._by_key[fragment.index] = call
        if fragment.id:
            self._by_key[fragment.id] = self._by_key[fragment.index, fragment.id] = call
        if fragment.extra_content:
            self._extras.setdefault("tool_calls", {})[call.id] = {"extra_content": fragment.extra_content}
        if delta:
            call.named_again = False
            call.add(delta, out)

    def _continued(self, fragment: _Fragment, name: str, delta: str) -> _Call | None:
        """The call that a fragment belongs to, or None if it begins one."""
        index, id = fragment.index, fragment.id
        call: _Call | None = self._by_key.get(index)
        if id:
            known: _Call | None = self._by_key.get((index, id)) or (None if name else self._by_key.get(id))
            if known is None:
                return None if name else call
            call = known
        if call is None:
            return None if name or not delta else self._by_key.get(None)
        if name and call.name and name != call.name:
            name_in_pieces = call.wire_id and not id and not call.arguments
            return call if name_in_pieces else None
        call.named_again |= bool(name)
        return None if call.named_again and not call.wire_id and call.ends_before(delta) else call

    def _marker(self, out: list[Chunk]) -> None:
        if self._reason is None and self._usage_at == self.events:
            self.complete = True
        super()._marker(out)

    def _close(self, cut: bool, out: list[Chunk]) -> None:
        if self._reason in _FAILURES:
            raise ProviderError(
                f"the provider gave up with finish reason {self._reason!r}", code=self._reason
            )
        if not self.complete and (cut or self._reason is None):
            return
        done = finished(
            self._reason,
            _REASONS,
            calls=bool(self._calls),
            refusal=unpack(self._refusal),
            native=self._native(),
        )
        stopped_in = self._by_key.get(None) if done.finish_reason != "tool_calls" else None
        for call in self._calls.values():
            if not call.custom:
                out.append(call.ready(cut=call is stopped_in))
            else:
                text = unpack(call.arguments)
                args, raw_args = (None, text) if call is stopped_in else (text, None)
                out.append(ToolCallReady(call.id, call.name, args, raw_args, kind="custom_tool_call"))
        self._end(done, out)

    def _native(self) -> Native | None:
        extras = self._extras
        if self._details:
            extras["reasoning_details"] = [
                {key: unpack(value) if type(value) is bytearray else value for key, value in detail.items()}
                for detail in self._details
            ]
        if self._reasoning and self._calls:
            extras["reasoning_content"] = unpack(self._reasoning)
        return Native("openai", extras) if extras else None

    def _count(self, usage: dict[str, Any]) -> Usage:
        prompt, output = tokens(usage, "prompt_tokens"), tokens(usage, "completion_tokens")
        reasoning = tokens(usage, "completion_tokens_details", "reasoning_tokens")
        if prompt + output + reasoning == tokens(usage, "total_tokens"):  # xAI counts reasoning apart
            output += reasoning
        cached = tokens(usage, "prompt_tokens_details", "cached_tokens")
        return Usage(prompt, output, cached or tokens(usage, "prompt_cache_hit_tokens"), reasoning, raw=usage)


def _read_parts(content: str | list[_Part], kind: type[Text | Reasoning], out: list[Chunk]) -> None:
    """Mistral sends a list of parts, with thinking nested inside."""
    for part in [_Part(content)] if isinstance(content, str) else content:
        if part.thinking:
            _read_parts(part.thinking, Reasoning, out)
        if part.text:
            out.append(kind(part.text))
