"""Anthropic Messages, as the relay sees it."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec

from ....runtime.json import dumps
from ...values import Wire
from ..dialect import Dialect, Event, Failure, Place, Reading, Rewriter, Role, Skimmer, add_to, objects
from ..format import Body
from . import FORMAT

_DELTAS: dict[str, tuple[Any, str]] = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("reasoning", "thinking"),
}
_OPENING = "message_start"
_FIRST_TEXT = "start", 0, "text"
# The caller runs those before `web_search`. The rest only look things up.
_HARMLESS_TOOLS = re.compile(
    r"custom|bash|text_editor|computer|browser|memory|wait|web_search|web_fetch|tool_search|advisor"
)
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class _Text(Wire):
    type: Literal["text_delta"]
    text: str


class _Thinking(Wire):
    type: Literal["thinking_delta"]
    text: str = msgspec.field(name="thinking")


class _TextEvent(Wire):
    type: Literal["content_block_delta"]
    index: int
    delta: _Text
    error: None = None


class _ThinkingEvent(_TextEvent):
    delta: _Thinking  # type: ignore[assignment]


_PARSERS: dict[str, Any] = {
    "text": msgspec.json.Decoder(_TextEvent).decode_lines,
    "reasoning": msgspec.json.Decoder(_ThinkingEvent).decode_lines,
}


class _Rewriter(Rewriter):
    _shift: int | None = None
    """What is added to the numbers of blocks. A continuation's first block settles it."""

    def align(self, event: Event) -> list[Event]:
        if self.carried is None:
            return [event]
        kind, before = event.get("type"), []
        if self._shift is None and kind in ("content_block_start", "message_delta"):
            self._shift = int((event.get("content_block") or {}).get("type") != "text")
            if self._shift:  # the model had no more text, so the caller's open block is closed for it
                before = [_start(0, {"type": "text", "text": ""}), {"type": "content_block_stop", "index": 0}]
        add_to(event, "index", self._shift or 0)
        if kind == "message_delta":
            add_to(event.get("usage"), "input_tokens", -self.carried)
            add_to(event.get("usage"), "output_tokens", self.carried)
        return [*before, event]


class Anthropic(Dialect):
    format = FORMAT
    # OpenAI's threads have messages too. The second form is Vertex's.
    path = re.compile(r"(?:^|/v1)/messages/?$|/anthropic/models/(claude[^/:]*):(?:streamR|r)awPredict$")
    rewriter = _Rewriter
    names_events = needs_closing = True
    closing = b'event: message_stop\ndata: {"type":"message_stop"}\n\n'

    def model(self, path: str, body: Body) -> str:
        found = self.path.search(path)
        return (found and found[1]) or super().model(path, body)

    def has_effects(self, body: Body) -> bool:
        kinds = (str(tool.get("type") or "custom") for tool in objects(body.get("tools")))
        stateful = any(map(body.get, ("mcp_servers", "container", "thread")))
        return stateful or not all(map(_HARMLESS_TOOLS.match, kinds))

    def read(self, event: Event) -> Reading:
        kind, reading = event.get("type"), Reading(Role.FRAME)
        index = event.get("index", 0)
        if kind == "content_block_delta":
            delta = event["delta"]
            place, field = _DELTAS.get(delta.get("type"), (None, ""))
            if place and isinstance(delta.get(field), str):
                reading.add_piece(Place(place, index), delta, field)
            else:
                reading.add_content((index, delta))
        elif kind == "content_block_start":
            _read_block(index, event["content_block"], reading)
        elif kind == "content_block_stop":
            reading.facts.append(("stop", index))
        elif kind == _OPENING:
            reading.facts.append(_OPENING)
            for index, block in enumerate(objects(event["message"].get("content"))):
                _read_block(index, block, reading)
        elif kind in ("message_delta", "message_stop"):
            reading.choices[0] = True
        else:
            reading.role = Role.IDLE
        return reading

    def skimmer(self, place: Place) -> Skimmer:
        parse, index = _PARSERS[place.kind], place.where

        def skim(lines: bytes) -> list[str]:
            events = parse(lines)
            texts = [each.delta.text for each in events if each.index == index]
            if len(texts) < len(events):
                raise ValueError("a delta of another block")
            return texts

        return skim

    def is_plain(self, facts: Sequence[Any]) -> bool:
        return list(facts) == [_OPENING, _FIRST_TEXT]

    def events_of(self, whole: Event) -> Iterator[Event]:
        ending = {name: value for name, value in whole.items() if name.startswith("stop_")}
        yield {"type": _OPENING, "message": {**whole, **dict.fromkeys(ending), "content": []}}
        for index, block in enumerate(objects(whole.get("content"))):
            deltas = list(_take_deltas(block))
            yield _start(index, block)
            yield from ({"type": "content_block_delta", "index": index, "delta": each} for each in deltas)
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": ending, "usage": whole.get("usage")}

    def empty_event(self, model: str, last: Event | None) -> Event:
        return {"type": "ping"}

    def error_body(self, failure: Failure) -> Event:
        usual = "invalid_request_error" if failure.status < 500 else "api_error"
        error = {"type": _ERROR_TYPES.get(failure.status, usual), "message": failure.message}
        return {"type": "error", "error": error}


def _read_block(index: int, block: dict[str, Any], reading: Reading) -> None:
    kind = block.get("type")
    if kind in ("text", "thinking") and not (block.get(kind) or block.get("citations")):
        reading.facts.append(("start", index, kind))
    else:
        reading.add_content((index, block))
        reading.raise_to(Role.CALL if kind == "tool_use" else Role.CONTENT)


def _start(index: int, block: dict[str, Any]) -> Event:
    return {"type": "content_block_start", "index": index, "content_block": block}


def _take_deltas(block: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Empty a whole block of what a stream sends as deltas."""
    for field in "text", "thinking", "signature":
        if block.get(field):
            yield {"type": f"{field}_delta", field: block[field]}
            block[field] = ""
    if block.get("input"):
        yield {"type": "input_json_delta", "partial_json": dumps(block["input"])}
        block["input"] = {}
