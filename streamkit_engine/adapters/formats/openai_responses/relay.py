"""OpenAI Responses, as the relay sees it."""

import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import msgspec

from ...values import Wire
from ..dialect import Dialect, Event, Failure, Place, Reading, Rewriter, Role, Skimmer, objects
from ..format import Body, lookup
from ..openai_chat.relay import openai_error
from . import FORMAT

_DELTAS: dict[str, Any] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "refusal",
    "response.reasoning.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
}
# These open or close a text, and hold nothing that its deltas do not.
_FRAMES = {
    *(kind.removesuffix("delta") + "done" for kind in _DELTAS),
    *(
        f"response.{part}.{step}"
        for part in ("content_part", "reasoning_summary_part")
        for step in ("added", "done")
    ),
}
_ITEMS = "response.output_item.added", "response.output_item.done"
_OPENING = "response.created"
_UNDER_WAY = _OPENING, "response.queued", "response.in_progress"
_HOSTED_CALLS = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp")
_HARMLESS_TOOLS = re.compile(
    r"function|custom|namespace|computer|local_shell|apply_patch|programmatic_tool_calling"  # the caller's
    r"|(web|file|tool|x)_search|image_generation|video_read|clock"
)


class _Delta(Wire):
    type: str
    delta: str
    output_index: int | None = None
    content_index: int | None = None
    summary_index: int | None = None
    error: None = None


_parse = msgspec.json.Decoder(_Delta).decode_lines


class _Rewriter(Rewriter):
    def __init__(self, shown: Sequence[Event], last: Event, carried: int | None) -> None:
        super().__init__(shown, last, carried)
        self._response: Event = next(iter(objects([each.get("response") for each in shown])), {})
        added = (each for each in shown if each.get("type") == _ITEMS[0])
        self._ids = {str(each.get("output_index")): lookup(each, "item.id") for each in added}
        self._numbers = count(_sequence(last) + 1)

    def align(self, event: Event) -> list[Event]:
        # By position, since some gateways change every id from event to event.
        known = self._ids.get(str(event.get("output_index")))
        self._rename(event, "item_id", known)
        self._rename(event.get("item"), "id", known)
        response = event.get("response")
        if isinstance(response, dict):
            self._rename(response, "id", self._response.get("id"))
            if "created_at" in self._response:
                response["created_at"] = self._response["created_at"]
            for index, item in enumerate(objects(response.get("output"))):
                self._rename(item, "id", self._ids.get(str(index)))
        return [event]

    def _rename(self, holder: Any, key: str, known: Any) -> None:
        if isinstance(known, str) and isinstance(holder, dict) and isinstance(holder.get(key), str):
            self.renamed[known], holder[key] = holder[key], known

    def number(self, event: Event) -> None:
        if "sequence_number" in event:
            event["sequence_number"] = next(self._numbers)


class OpenAIResponses(Dialect):
    format = FORMAT
    path = re.compile(r"/responses/?$")
    rewriter = _Rewriter
    names_events = True
    opens_first = True

    def has_effects(self, body: Body) -> bool:
        # A response that is merely stored changes nothing that another request will see. A stored prompt
        # may bring tools of its own.
        stateful = any(map(body.get, ("conversation", "background", "prompt")))
        return stateful or any(map(_acts, objects(body.get("tools"))))

    def read(self, event: Event) -> Reading:
        kind, reading = str(event.get("type")), Reading(Role.FRAME)
        where = kind, event.get("output_index"), event.get("content_index"), event.get("summary_index")
        if kind in _DELTAS and isinstance(event.get("delta"), str):
            reading.add_piece(Place(_DELTAS[kind], where), event, "delta")
        elif kind in _FRAMES or kind == _OPENING:
            reading.facts.append(where)
        elif kind in _ITEMS:
            _read_item(where, event.get("item") or {}, reading)
        elif "response" in event:
            reading.choices[0] = kind not in _UNDER_WAY
        elif kind.startswith("response."):
            reading.add_content({**event, "sequence_number": None, "obfuscation": None})
        else:
            reading.role = Role.IDLE
        return reading

    def skimmer(self, place: Place) -> Skimmer:
        where = place.where

        def skim(lines: bytes) -> list[str]:
            events = _parse(lines)
            texts = [
                each.delta
                for each in events
                if (each.type, each.output_index, each.content_index, each.summary_index) == where
            ]
            if len(texts) < len(events):
                raise ValueError("a delta of another part")
            return texts

        return skim

    def events_of(self, whole: Event) -> Iterator[Event]:
        begun: Event = {
            **whole,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "incomplete_details": None,
        }
        events: list[Event] = [{"type": _OPENING, "response": begun}]
        for index, item in enumerate(objects(whole.get("output"))):
            events += [{**each, "output_index": index} for each in _item_events(item)]
        events.append({"type": f"response.{whole.get('status')}", "response": whole})
        return ({**event, "sequence_number": number} for number, event in enumerate(events))

    def empty_event(self, model: str, last: Event | None) -> Event:
        # The last number is used again, so that the provider's own events keep theirs.
        if last and last.get("type") in _UNDER_WAY:
            return {**last, "type": "response.in_progress"}
        # Once there is output, `in_progress` would have to repeat it: the JavaScript SDK takes its word.
        return {"type": "keepalive", "sequence_number": _sequence(last)}

    def error_body(self, failure: Failure) -> Event:
        return openai_error(failure)

    def error_events(self, failure: Failure, first: Event | None, last: Event | None) -> list[Event]:
        """Both, as OpenAI sends them: the SDKs raise on the first, and Codex asks again on the second."""
        error, number = openai_error(failure)["error"], _sequence(last) + 1
        told = {"code": error["code"], "message": failure.message}
        response = {
            **((first or {}).get("response") or {"object": "response", "output": []}),
            "status": "failed",
        }
        return [
            {"type": "error", "sequence_number": number, **told, "param": None, "error": error},
            {
                "type": "response.failed",
                "sequence_number": number + 1,
                "response": {**response, "error": told},
            },
        ]


def _sequence(event: Event | None) -> int:
    number = event and event.get("sequence_number")
    return number if type(number) is int else -1


def _acts(tool: dict[str, Any]) -> bool:
    kind = str(tool.get("type"))
    if kind == "shell":
        return lookup(tool, "environment.type") not in (None, "local")
    return not _HARMLESS_TOOLS.match(kind)


def _read_item(where: Any, item: dict[str, Any], reading: Reading) -> None:
    kind = str(item.get("type"))
    if kind in ("message", "reasoning"):
        # One reply's sealed thinking does not go with another's text. It is final only when done.
        sealed = item.get("encrypted_content") if where[0] == _ITEMS[1] else None
        reading.facts.append((where, kind, sealed))
        return
    reading.add_content((where, item))
    is_hosted = kind.startswith(_HOSTED_CALLS) or item.get("execution") == "server"
    if kind == "mcp_approval_request" or (kind.endswith("_call") and not is_hosted):
        reading.raise_to(Role.CALL)


def _item_events(item: dict[str, Any]) -> Iterator[Event]:
    kind = item.get("type")
    streamed: dict[Any, Any] = {"message": {"content": []}, "function_call": {"arguments": ""}}
    yield {"type": _ITEMS[0], "item": {**item, **streamed.get(kind, {})}}
    at = {"item_id": item.get("id")}
    if kind == "function_call":
        arguments = item.get("arguments")
        yield {"type": "response.function_call_arguments.delta", **at, "delta": arguments}
        yield {
            "type": "response.function_call_arguments.done",
            **at,
            "arguments": arguments,
            "name": item["name"],
        }
    for index, part in enumerate(objects(item.get("content")) if kind == "message" else ()):
        at["content_index"] = index
        field = "refusal" if part.get("type") == "refusal" else "text"
        extra = {"logprobs": part.get("logprobs") or []} if field == "text" else {}
        yield {"type": "response.content_part.added", **at, "part": {**part, field: ""}}
        yield {"type": f"response.{part.get('type')}.delta", **at, "delta": part.get(field), **extra}
        yield {"type": f"response.{part.get('type')}.done", **at, field: part.get(field), **extra}
        yield {"type": "response.content_part.done", **at, "part": part}
    yield {"type": _ITEMS[1], "item": item}
