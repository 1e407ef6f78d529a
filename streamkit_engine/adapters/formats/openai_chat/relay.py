"""OpenAI Chat Completions, as the relay sees it."""

import re
import time
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal

import msgspec

from ..dialect import Dialect, Event, Failure, Place, Reading, Rewriter, Role, Skimmer, add_to, objects
from ..format import Body
from . import FORMAT

_TEXTS: dict[str, Any] = {
    "reasoning_content": "reasoning",
    "reasoning": "reasoning",
    "content": "text",
    "refusal": "refusal",
}
_CALLS = "tool_calls", "function_call"
# The caller runs the first two, and the others only look things up.
_HARMLESS_TOOLS = ("function", "custom", "web_search", "browser_search", "retrieval", None)
_ENVELOPE = "id", "object", "created", "model", "system_fingerprint"


@cache
def _skimmer(field: str) -> Skimmer:
    others: list[Any] = [(name, Literal[""] | None, None) for name in _TEXTS if name != field]
    others += [
        ("role", str | None, None),
        ("tool_calls", tuple[()] | None, None),
        ("function_call", None, None),
    ]
    delta = msgspec.defstruct(
        "Delta", [("text", str), *others], rename={"text": field}, forbid_unknown_fields=True, gc=False
    )
    ends = [(name, None, None) for name in ("finish_reason", "native_finish_reason", "error", "message")]
    choice = msgspec.defstruct("Choice", [("delta", delta), ("index", Literal[0], 0), *ends], gc=False)
    extras = [(name, None, None) for name in ("usage", "error", "x_groq")]
    event = msgspec.defstruct("Event", [("choices", tuple[choice]), *extras], gc=False)  # type: ignore[valid-type]
    parse: Any = msgspec.json.Decoder(event).decode_lines
    return lambda lines: [each.choices[0].delta.text for each in parse(lines)]


class _Rewriter(Rewriter):
    def align(self, event: Event) -> list[Event]:
        event.update(
            {name: self.last[name] for name in ("id", "created") if event.get(name) and name in self.last}
        )
        for choice in objects(event.get("choices")):
            if isinstance(choice.get("delta"), dict):
                choice["delta"].pop("role", None)  # some clients would add it to the first
        if self.carried:
            add_to(event.get("usage"), "prompt_tokens", -self.carried)
            add_to(event.get("usage"), "completion_tokens", self.carried)
        return [event]


class OpenAIChat(Dialect):
    format = FORMAT
    path = re.compile(r"/chat/completions/?$")
    rewriter = _Rewriter
    closing = b"data: [DONE]\n\n"

    def choices(self, body: Body) -> object:
        return body.get("n")

    def has_effects(self, body: Body) -> bool:
        return any(tool.get("type") not in _HARMLESS_TOOLS for tool in objects(body.get("tools")))

    def read(self, event: Event) -> Reading:
        reading = Reading(Role.FRAME if event.get("choices") or event.get("usage") else Role.IDLE)
        for choice in objects(event.get("choices")):
            index = choice.get("index") or 0
            reading.choices[index] = bool(choice.get("finish_reason"))
            if isinstance(choice.get("text"), str):
                reading.add_piece(Place("text", (index, "text")), choice, "text")
            delta = choice.get("delta")
            if not isinstance(delta, dict):
                delta = choice.get("message") or {}
            for name, value in delta.items():
                if name in _TEXTS and isinstance(value, str):
                    reading.add_piece(Place(_TEXTS[name], (index, name)), delta, name)
                elif name != "role" and value not in (None, "", [], {}):
                    reading.add_content((index, name, value))
                    reading.raise_to(Role.CALL if name in _CALLS else Role.CONTENT)
        return reading

    def skimmer(self, place: Place) -> Skimmer | None:
        field = next((name for name in _TEXTS if place.where == (0, name)), None)
        return _skimmer(field) if field else None

    def events_of(self, whole: Event) -> Iterator[Event]:
        envelope = {**whole, "object": "chat.completion.chunk", "usage": None}
        endings: list[Event] = []
        for choice in objects(whole.get("choices")):
            delta = choice.pop("message", None) or {}
            for index, call in enumerate(objects(delta.get("tool_calls"))):
                call["index"] = index
            yield {**envelope, "choices": [{**choice, "delta": delta, "finish_reason": None}]}
            endings.append({**choice, "delta": {}, "logprobs": None})
        yield {**envelope, "choices": endings, "usage": whole.get("usage")}

    def empty_event(self, model: str, last: Event | None) -> Event:
        # A client may keep the first id that it sees. Azure opens with a blank one, so they pass that over.
        blank = {"id": "", "object": "", "created": int(time.time()), "model": model}
        envelope = {name: last[name] for name in _ENVELOPE if name in last} if last else blank
        return {**envelope, "choices": [{"index": 0, "delta": {}, "finish_reason": None}]}

    def error_body(self, failure: Failure) -> Event:
        return openai_error(failure)


def openai_error(failure: Failure) -> Event:
    status = failure.status
    kind = (
        "rate_limit_exceeded"
        if status == 429
        else "invalid_request_error"
        if status < 500
        else "server_error"
    )
    return {"error": {"message": failure.message, "type": kind, "param": None, "code": failure.code or kind}}
