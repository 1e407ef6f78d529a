"""OpenAI Responses. Items are told apart by `output_index`, since some gateways change every id."""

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
from ....errors import ProtocolError, ProviderError, Truncated
from ....runtime.json import encodable
from ...calls import OpenCall, error_text, parse_arguments
from ...decoder import Decoder, finished, tokens
from ...failures import provider_error
from ...values import Wire, pack, unpack

_REASONS = {
    "completed": "stop",
    **dict.fromkeys(("max_output_tokens", "max_tokens"), "length"),
    "content_filter": "content_filter",
}
# Each event of deltas, and the type of the finished part that holds the same text.
_PARTS = {
    "response.output_text.delta": "output_text",
    "response.reasoning_text.delta": "reasoning_text",
    "response.reasoning.delta": "reasoning_text",
    "response.reasoning_summary_text.delta": "summary_text",
    "response.refusal.delta": "refusal",
}
_ARGUMENTS = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")
_ITEMS = ("response.output_item.added", "response.output_item.done")
_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")
_STREAMED_CALLS = {"function_call": "arguments", "custom_tool_call": "input"}
_CLIENT_CALLS = (*_STREAMED_CALLS, "computer_call", "local_shell_call", "apply_patch_call")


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
    output_index: int = 0
    delta: Any = None
    item: dict[str, Any] | None = None
    response: _Response | None = None
    code: Any = None
    message: Any = None


class _Item:
    __slots__ = ("call", "done", "fields", "texts")

    def __init__(self) -> None:
        self.fields: dict[str, Any] = {}
        self.texts: dict[str, bytearray] = {}
        self.call: OpenCall | None = None
        self.done = False


def _caller_runs(item: dict[str, Any]) -> bool:
    if item.get("type") == "shell_call":
        return (item.get("environment") or {}).get("type") in (None, "local")
    return item.get("type") in _CLIENT_CALLS or item.get("execution") == "client"


def _missing(whole: str, sent: bytearray) -> str:
    """The end of `whole` that no delta has carried."""
    whole, start = encodable(whole), encodable(unpack(sent))
    return whole[len(start) :] if whole.startswith(start) else ""


class OpenAIResponsesDecoder(Decoder):
    """Its `Native` holds the response's output items."""

    __slots__ = ("_items", "_replayed", "_sequence", "response_id")
    _shape = _Event
    _parse = msgspec.json.Decoder(_Event).decode
    _known = frozenset((*_PARTS, *_ARGUMENTS, *_ITEMS, *_ENDINGS, "error"))

    def __init__(self, **limits: int) -> None:
        super().__init__(**limits)
        self.response_id: str | None = None
        self._items: dict[int, _Item] = {}
        self._sequence = self._replayed = -1

    @property
    def cursor(self) -> str | None:
        return str(self._sequence) if self._sequence >= 0 else None

    def reattach(self) -> None:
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
        if part := _PARTS.get(kind):
            if type(event.delta) is not str:
                raise ProtocolError(f"a {kind} event has no text")
            if event.delta:
                self.events += 1
                self._add(
                    self._items.get(event.output_index) or self._item(event.output_index),
                    part,
                    event.delta,
                    out,
                )
        elif kind.startswith("response."):
            self.events += 1
            self._read_other(event, out)
        elif not kind and event.status and event.output is not None:
            self._read_whole(event, out)

    def _read_other(self, event: _Event, out: list[Chunk]) -> None:
        kind = event.type
        if kind in _ARGUMENTS:
            if call := self._item(event.output_index).call:
                call.add(event.delta, out)
        elif kind in _ITEMS and event.item:
            read = self._open if kind == _ITEMS[0] else self._complete
            read(self._item(event.output_index), event.item, out)
        elif kind in _ENDINGS:
            self._finish(event.response or _Response(), kind.removeprefix("response."), out)
        elif event.response:
            self.response_id = self.response_id or event.response.id

    def _read_whole(self, response: _Response, out: list[Chunk]) -> None:
        self.response_id = self.response_id or response.id
        if response.status in ("queued", "in_progress"):
            raise Truncated(f"the response is still {response.status}")
        self.events += 1
        if response.status in ("completed", "incomplete") and not self._lines_up(response.output or []):
            raise ProtocolError("the stored response is not the one that was being streamed")
        self._finish(response, response.status or "", out)

    def _item(self, index: int) -> _Item:
        if index not in self._items:
            self._items[index] = _Item()
        return self._items[index]

    def _add(self, item: _Item, part: str, delta: str, out: list[Chunk]) -> None:
        if part not in item.texts:
            item.texts[part] = bytearray()
        item.texts[part] += pack(delta)
        if part != "refusal":
            out.append(Text(delta) if part == "output_text" else Reasoning(delta))

    def _open(self, item: _Item, fields: dict[str, Any], out: list[Chunk], *, whole: bool = False) -> None:
        item.fields = fields
        kind = fields["type"]
        client = _caller_runs(fields)
        # The id of a built-in tool's call may still change, so that one starts when it is whole.
        if item.call or not kind.endswith("_call") or (client and not whole and kind not in _STREAMED_CALLS):
            return
        id, name = fields.get("call_id") or fields.get("id"), fields.get("name") or kind.removesuffix("_call")
        item.call = OpenCall(str(id or ""), str(name))
        out.append(ToolCallStart(item.call.id, item.call.name, server=not client))

    def _complete(self, item: _Item, fields: dict[str, Any], out: list[Chunk]) -> None:
        if item.done:
            return
        item.done = True
        self._open(item, fields, out, whole=True)
        if item.call:
            self._ready(item.call, fields, out)
        elif fields["type"] == "mcp_approval_request":
            out.append(Approval(str(fields["id"]), f"{fields.get('server_label')}: {fields.get('name')}"))
        for part, whole in _texts(fields).items():
            # Raw reasoning and its summary are sometimes the same text under two names.
            known = part in item.texts or part in ("output_text", "refusal") or not item.texts
            if known and (tail := _missing(whole, item.texts.get(part, bytearray()))):
                self._add(item, part, tail, out)
        for content in _parts(fields):
            for annotation in content.get("annotations") or ():
                self._cite(annotation)

    def _ready(self, call: OpenCall, fields: dict[str, Any], out: list[Chunk]) -> None:
        kind = fields["type"]
        cut = fields.get("status") in ("incomplete", "in_progress")
        raw_args = None
        if field := _STREAMED_CALLS.get(kind):
            text = fields.get(field) or unpack(call.arguments)
            call.add(_missing(text, call.arguments), out)
            fields["call_id"], fields[field] = call.id, text
            args, raw_args = parse_arguments(text) if kind == "function_call" else (text, None)
            if cut and (kind != "function_call" or not text.strip()):
                args, raw_args = None, text
        else:
            args = fields.get("action") or fields.get("operation") or fields.get("arguments")
            args = args or {key: fields[key] for key in ("code", "queries", "actions") if key in fields}
            if isinstance(args, str):
                args, raw_args = parse_arguments(args)
            if cut and _caller_runs(fields):
                args = None
        out.append(
            ToolCallReady(call.id, call.name, args, raw_args, None if kind == "function_call" else kind)
        )
        if not _caller_runs(fields):
            result = next(filter(None, map(fields.get, ("output", "outputs", "results", "result"))), None)
            failed = fields.get("error") or fields.get("status") == "failed"
            out.append(ToolResult(call.id, result, error_text(fields.get("error")) if failed else None))

    def _lines_up(self, output: list[dict[str, Any]]) -> bool:
        """Whether `output` holds what was streamed, at the same positions."""
        for index, item in self._items.items():
            if not 0 <= index < len(output) or item.fields.get("type") not in (
                None,
                output[index].get("type"),
            ):
                return False
            sent = encodable(unpack(item.texts.get("output_text", bytearray())))
            if not encodable(_texts(output[index]).get("output_text", "")).startswith(sent):
                return False
        return True

    def _finish(self, response: _Response, status: str, out: list[Chunk]) -> None:
        self._usage = response.usage
        if response.error or status == "failed":
            raise provider_error({"error": response.error or "the response failed"})
        if status not in ("completed", "incomplete"):
            raise ProviderError(f"the response was {status}", code=status, retryable=False)
        if self._lines_up(output := response.output or []):
            for index, fields in enumerate(output):
                self._complete(self._item(index), fields, out)
        items = [self._items[index] for index in sorted(self._items)]
        for item in items:
            if item.call and not item.done:
                self._complete(item, item.fields | {"status": status}, out)
        content = [item.fields for item in items if item.done]
        special = any(
            fields["type"] not in ("message", "function_call") or fields.get("phase") for fields in content
        )
        done = finished(
            str((response.incomplete_details or {}).get("reason") or status),
            _REASONS,
            calls=any(item.call and _caller_runs(item.fields) for item in items),
            refusal="".join(unpack(item.texts["refusal"]) for item in items if "refusal" in item.texts),
            native=Native("openai-responses", content) if special else None,
        )
        self._end(done, out)

    def _count(self, usage: dict[str, Any]) -> Usage:
        return Usage(
            tokens(usage, "input_tokens"),
            tokens(usage, "output_tokens"),
            tokens(usage, "input_tokens_details", "cached_tokens"),
            tokens(usage, "output_tokens_details", "reasoning_tokens"),
            raw=usage,
        )


def _parts(item: dict[str, Any]) -> list[dict[str, Any]]:
    if item.get("type") not in ("message", "reasoning"):
        return []
    return [*(item.get("summary") or ()), *(item.get("content") or ())]


def _texts(item: dict[str, Any]) -> dict[str, str]:
    texts: dict[str, list[str]] = {}
    for part in _parts(item):
        if part.get("type") in _PARTS.values():
            texts.setdefault(part["type"], []).append(part.get("text") or part.get("refusal") or "")
    return {kind: "".join(pieces) for kind, pieces in texts.items()}
