"""Gemini's generateContent, as the relay sees it."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from ...values import Wire
from ..dialect import Dialect, Event, Failure, Place, Reading, Rewriter, Role, Skimmer, objects
from ..format import Body
from . import FORMAT

_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
}
# The caller runs the first two, and the rest only look things up.
_HARMLESS_TOOLS = re.compile(r"function|computer|.*(search|retrieval|maps|context)", re.IGNORECASE)


class _Part(Wire, forbid_unknown_fields=True):
    text: str
    thought: bool = False


class _Content(Wire):
    parts: tuple[_Part]


class _Candidate(Wire, rename="camel"):
    content: _Content
    index: Literal[0] = 0
    finish_reason: None = None
    grounding_metadata: None = None


class _Delta(Wire, rename="camel"):
    candidates: tuple[_Candidate]
    prompt_feedback: None = None
    error: None = None


_parse = msgspec.json.Decoder(_Delta).decode_lines


class _Rewriter(Rewriter):
    def align(self, event: Event) -> list[Event]:
        event.update({name: self.last[name] for name in ("responseId", "createTime") if name in self.last})
        return [event]


class Gemini(Dialect):
    format = FORMAT
    path = re.compile(r"/models/([^/:]+)(?::|%3[Aa])(streamG|g)enerateContent$")
    rewriter = _Rewriter

    def model(self, path: str, body: Body) -> str:
        found = self.path.search(path)
        return found[1] if found else ""

    def is_streamed(self, path: str, query: str, body: Body) -> bool:
        # Without `alt=sse` the reply is one JSON array, which is passed on once it is whole.
        return path.endswith("streamGenerateContent") and "alt=sse" in query.split("&")

    def choices(self, body: Body) -> object:
        settings = _settings(body)
        return settings.get("candidateCount") or settings.get("candidate_count")

    def is_repeatable(self, body: Body) -> bool:
        return super().is_repeatable(_settings(body))

    def has_effects(self, body: Body) -> bool:
        kinds = (kind for tool in objects(body.get("tools")) for kind in tool if tool[kind] is not None)
        return not all(map(_HARMLESS_TOOLS.match, kinds))

    def read(self, event: Event) -> Reading:
        reading = Reading(Role.FRAME)
        for candidate in objects(event.get("candidates")):
            index = candidate.get("index") or 0
            reason = candidate.get("finishReason")
            reading.choices[index] = bool(reason) and reason != "FINISH_REASON_UNSPECIFIED"
            for part in objects((candidate.get("content") or {}).get("parts")):
                rest = {name: value for name, value in part.items() if name != "thought"}
                if isinstance(part.get("text"), str):
                    reading.add_piece(
                        Place("reasoning" if part.get("thought") else "text", index), part, "text"
                    )
                    del rest["text"]
                if rest:
                    reading.add_content((index, rest))
                    reading.raise_to(Role.CALL if "functionCall" in rest else Role.CONTENT)
            if candidate.get("groundingMetadata"):
                reading.add_content((index, candidate["groundingMetadata"]))
        return reading

    def skimmer(self, place: Place) -> Skimmer | None:
        thought = place.kind == "reasoning"

        def skim(lines: bytes) -> list[str]:
            parts = [each.candidates[0].content.parts[0] for each in _parse(lines)]
            texts = [part.text for part in parts if part.thought is thought]
            if len(texts) < len(parts):
                raise ValueError("thought and text together")
            return texts

        return skim if place.where == 0 else None

    def events_of(self, whole: Event) -> Iterator[Event]:
        yield whole

    def empty_event(self, model: str, last: Event | None) -> Event:
        # Google's SDK chokes on a comment, and leaves a turn out of a chat if any event of it has no part.
        return {"candidates": [{"content": {"parts": [{"text": ""}], "role": "model"}, "index": 0}]}

    def error_body(self, failure: Failure) -> Event:
        usual = "INVALID_ARGUMENT" if failure.status < 500 else "UNAVAILABLE"
        status = _STATUSES.get(failure.status, usual)
        return {"error": {"code": failure.status, "message": failure.message, "status": status}}


def _settings(body: Body) -> dict[str, Any]:
    settings = body.get("generationConfig") or body.get("generation_config")
    return settings if isinstance(settings, dict) else {}
