"""OpenAI Responses. A finished item is the last word on its content, and fills in what no delta carried."""

from typing import Any

import msgspec

from ....chunks import (
    Approval,
    Chunk,
    Native,
    Reasoning,
    Text,
    ToolCallReady,
    ToolCallStart,
    ToolResult,
    Usage,
)
from ....errors import ProtocolError, Truncated
from ....runtime.json import dumps, encodable
from ...calls import Calls, OpenCall, error_text, parse_arguments
from ...decoder import Decoder
from ...failures import provider_error
from ...logprobs import Speller
from ...values import KEEP_ALIVES, Wire, as_text, tokens, unpack
from .items import STREAMED_CALLS, Fields, Item, Items, caller_runs, parts_of, texts_of

# Each event of deltas: the type of the finished part that holds the same text, and of its item.
_PARTS = {
    "response.output_text.delta": ("output_text", "message"),
    "response.refusal.delta": ("refusal", "message"),
    "response.reasoning_text.delta": ("reasoning_text", "reasoning"),
    "response.reasoning.delta": ("reasoning_text", "reasoning"),
    "response.reasoning_summary_text.delta": ("summary_text", "reasoning"),
}
_ARGUMENTS = {
    "response.function_call_arguments.delta": "function_call",
    "response.custom_tool_call_input.delta": "custom_tool_call",
}
_ITEMS = ("response.output_item.added", "response.output_item.done")
_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")
_WAITING = ("queued", "in_progress")
_SIGNS_OF_LIFE = frozenset(f"response.{name}" for name in (*_WAITING, *KEEP_ALIVES))


class _Response(Wire):
    id: str | None = None
    status: str | None = None
    output: list[dict[str, Any]] | None = None
    usage: dict[str, Any] | None = None
    error: Any = None
    incomplete_details: dict[str, Any] | None = None


class _Event(_Response):
    type: str = ""
    sequence_number: int | None = None
    item_id: str | None = None
    output_index: int | None = None
    delta: Any = None
    logprobs: tuple[Any, ...] | None = None
    item: dict[str, Any] | None = None
    response: _Response | None = None
    code: Any = None
    message: Any = None


def _missing(whole: str, sent: bytearray) -> str:
    """The end of `whole` that no delta has carried."""
    whole, start = encodable(whole), encodable(unpack(sent))
    return whole[len(start) :] if whole.startswith(start) else ""


class OpenAIResponsesDecoder(Decoder):
    """Decodes OpenAI Responses. It takes the options of `Decoder`.

    Its `Native` holds the response's output items.
    """

    __slots__ = ("_calls", "_items", "_replayed", "_route", "_sequence", "_target", "_writer", "response_id")
    _shape = _Event
    _parse = msgspec.json.Decoder(_Event).decode
    _known = frozenset((*_PARTS, *_ARGUMENTS, *_ITEMS, *_ENDINGS, "error"))

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.response_id: str | None = None
        """The provider's id for the response, once it has said it."""
        self._items = Items()
        self._calls = Calls()
        # The type, id and index of the last delta, and where it went. Most deltas follow it.
        self._route: tuple[str, str | None, int | None] | None = None
        self._target: tuple[Item, str, bytearray]
        self._writer: Item | None = None  # of the latest text
        self._sequence = self._replayed = -1

    @property
    def cursor(self) -> str | None:
        """The last event's sequence number, to send as `starting_after`."""
        return str(self._sequence) if self._sequence >= 0 else None

    def reattach(self) -> None:
        """A new connection replays from `cursor`. Events that were read already are skipped."""
        super().reattach()
        self._replayed = self._sequence

    def _handle(self, event: _Event, out: list[Chunk]) -> None:
        kind = event.type
        if kind == "error" or (event.error and not event.status):
            raise provider_error({"error": event.error or {"code": event.code, "message": event.message}})
        if event.sequence_number is not None:
            if event.sequence_number <= self._replayed:
                return
            self._sequence = event.sequence_number
        if kind in _PARTS:
            delta = event.delta if type(event.delta) is str else as_text(event.delta)
            if (kind, event.item_id, event.output_index) != self._route:
                self._aim(event)
            item, part, kept = self._target
            if event.logprobs and part == "output_text":
                item.has_logprobs = True
                self._need_speller().add_openai(event.logprobs)
            if not delta:
                return
            if not delta.isspace():
                self.events += 1
            kept += delta.encode("utf-8", "surrogatepass")
            if part == "output_text" and self._verbatim:  # nearly every event
                out.append(Text(delta))
            else:
                self._give(part, delta, out)
        elif kind in _ARGUMENTS:
            delta = event.delta if type(event.delta) is str else as_text(event.delta)
            call = self._items.of_delta(event.item_id, event.output_index, _ARGUMENTS[kind]).call
            if delta and not delta.isspace():
                self.events += 1
            if call:
                call.add(delta, out)
        elif kind.startswith("response."):
            self._route = None
            self._read_other(event, out)
        elif not kind and event.status and event.output is not None:
            self._read_whole(event, out)

    def _aim(self, event: _Event) -> None:
        part, kind = _PARTS[event.type]
        item = self._items.of_delta(event.item_id, event.output_index, kind)
        self._route = event.type, event.item_id, event.output_index
        if part not in item.texts:
            item.texts[part] = bytearray()
        self._target = item, part, item.texts[part]
        if part == "output_text":
            self._writer = item

    def _give(self, part: str, delta: str, out: list[Chunk]) -> None:
        if part == "output_text":
            self._say(delta, out)
        elif part != "refusal":
            out.append(Reasoning(delta))

    def _read_other(self, event: _Event, out: list[Chunk]) -> None:
        kind = event.type
        self.events += kind not in _SIGNS_OF_LIFE or not self.events
        if kind == _ITEMS[0] and event.item:
            self._open(self._items.of_added(event.item, event.output_index), event.item, out)
        elif kind == _ITEMS[1] and event.item:
            self._complete(self._items.of_done(event.item, event.output_index), event.item, out)
        elif kind in _ENDINGS:
            response = event.response or _Response()
            # Gateways send `response.completed` whatever became of the response.
            own_status = None if response.status in _WAITING else response.status
            self._finish(response, self._endings.graver(kind.removeprefix("response."), own_status), out)
        elif event.response:
            self.response_id = self.response_id or event.response.id

    def _read_whole(self, response: _Response, out: list[Chunk]) -> None:
        self.response_id = self.response_id or response.id
        if response.status in _WAITING:
            raise Truncated(f"the response is still {response.status}")
        self.events += 1
        if response.status in ("completed", "incomplete") and not self._items.line_up_with(
            response.output or []
        ):
            raise ProtocolError("the stored response is not the one that was being streamed")
        self._finish(response, response.status, out)

    def _open(self, item: Item, fields: Fields, out: list[Chunk], *, whole: bool = False) -> None:
        item.fields = fields
        kind = fields["type"]
        client = caller_runs(fields)
        # The id of a built-in tool's call may still change, so that one starts when it is whole.
        if item.call or not kind.endswith("_call") or (client and not whole and kind not in STREAMED_CALLS):
            return
        id, name = fields.get("call_id") or fields.get("id"), fields.get("name") or kind.removesuffix("_call")
        item.call = OpenCall(str(id or ""), str(name))
        if client:
            self._items.note_call(item)
            self._calls.begin(item.call, out)
        else:
            out.append(ToolCallStart(item.call.id, item.call.name, server=True))

    def _complete(self, item: Item, fields: Fields, out: list[Chunk]) -> None:
        if item.done:
            return
        item.done = True
        self._open(item, fields, out, whole=True)
        if item.call:
            self._end_call(item, item.call, out)
        elif fields["type"] == "mcp_approval_request":
            out.append(Approval(str(fields["id"]), f"{fields.get('server_label')}: {fields.get('name')}"))
        for part, whole in texts_of(fields).items():
            # Raw reasoning and its summary are sometimes the same text under two names.
            known = item.texts.get(part) or part in ("output_text", "refusal") or not any(item.texts.values())
            if known and (tail := _missing(whole, item.texts.get(part, bytearray()))):
                item.texts.setdefault(part, bytearray()).extend(tail.encode())
                self._give(part, tail, out)
                if part == "output_text":
                    self._writer, item.has_logprobs = item, False
        if item is self._writer and not item.has_logprobs:
            self._spell_whole(item, out)
        for content in parts_of(fields):
            for annotation in content.get("annotations") or ():
                self._cite(annotation)

    def _spell_whole(self, item: Item, out: list[Chunk]) -> None:
        """Use the logprobs of a finished item, whose text is the last that was given."""
        entries = [entry for part in parts_of(item.fields) for entry in part.get("logprobs") or ()]
        if entries:
            speller = Speller()
            speller.add_openai(entries)
            speller.add_text(item.sent("output_text"))
            self._spell(speller, out)

    def _end_call(self, item: Item, call: OpenCall, out: list[Chunk]) -> None:
        fields = item.fields
        cut = fields.get("status") in ("incomplete", "in_progress")
        if fields["type"] in STREAMED_CALLS:
            args, raw_args = _streamed_arguments(call, fields, cut, out)
        else:
            args, raw_args = _built_in_arguments(fields, cut)
        kind = None if fields["type"] == "function_call" else fields["type"]
        ready = ToolCallReady(call.id, call.name, args, raw_args, kind)
        if caller_runs(fields):
            fields["call_id"] = call.id
            item.repeated = not self._calls.end(call, ready, out)
        else:
            result = next(filter(None, map(fields.get, ("output", "outputs", "results", "result"))), None)
            failed = fields.get("error") or fields.get("status") == "failed"
            out += ready, ToolResult(call.id, result, error_text(fields.get("error")) if failed else None)

    def _finish(self, response: _Response, status: str | None, out: list[Chunk]) -> None:
        self._usage = response.usage
        if response.error or status == "failed":
            raise provider_error({"error": response.error or "the response failed"})
        reason = (response.incomplete_details or {}).get("reason")
        word = str(reason) if reason and status in ("completed", "incomplete") else status
        for item, fields in self._items.pair_with(response.output or []):
            self._complete(item, fields, out)
        items = self._items.in_order()
        for item in items:
            if item.call and not item.done:
                whole = self._endings.meaning(word) in ("stop", "tool_calls")
                self._complete(item, item.fields | {"status": "completed" if whole else "incomplete"}, out)
        content = [item.fields for item in items if item.done and not item.repeated]
        special = any(
            fields["type"] not in ("message", "function_call") or fields.get("phase") for fields in content
        )
        done = self._endings.done(
            word,
            calls=any(item.call and caller_runs(item.fields) for item in items),
            refusal="".join(item.sent("refusal") for item in items if "refusal" in item.texts),
            native=Native("openai-responses", content) if special else None,
        )
        self._end(done, out)

    def _written(self) -> tuple[int, int]:
        answer = thinking = 0
        for item in self._items.placed.values():
            answer += item.call.size if item.call else 0
            for part, text in item.texts.items():
                if part in ("output_text", "refusal"):
                    answer += len(text)
                else:
                    thinking += len(text)
        return answer, thinking

    def _count(self, usage: dict[str, Any]) -> Usage:
        return Usage(
            tokens(usage, "input_tokens"),
            tokens(usage, "output_tokens"),
            tokens(usage, "input_tokens_details", "cached_tokens"),
            tokens(usage, "output_tokens_details", "reasoning_tokens"),
            cache_write_tokens=tokens(usage, "input_tokens_details", "cache_write_tokens"),
            raw=usage,
        )


def _streamed_arguments(
    call: OpenCall, fields: Fields, cut: bool, out: list[Chunk]
) -> tuple[Any, str | None]:
    """The `args` and `raw_args` of a function or custom call. `fields` is left fit to be sent back."""
    field = STREAMED_CALLS[fields["type"]]
    given = fields.get(field)
    text = (dumps(given) if isinstance(given, dict) else given) or unpack(call.arguments)
    call.add(_missing(text, call.arguments), out)
    fields[field] = text
    if fields["type"] != "function_call":
        return (None, text) if cut else (text, None)
    if text != unpack(call.arguments):  # the item overrules its deltas
        call = OpenCall(call.id, call.name)
        call.add(text, [])
    ready = call.ready(cut=cut)
    if ready.args is not None and parse_arguments(text)[0] is None:
        fields[field] = dumps(ready.args)
    return ready.args, ready.raw_args


def _built_in_arguments(fields: Fields, cut: bool) -> tuple[Any, str | None]:
    args = fields.get("action") or fields.get("operation") or fields.get("arguments")
    args = args or {key: fields[key] for key in ("code", "queries", "actions") if key in fields}
    args, raw_args = parse_arguments(args) if isinstance(args, str) else (args, None)
    return None if cut and caller_runs(fields) else args, raw_args
