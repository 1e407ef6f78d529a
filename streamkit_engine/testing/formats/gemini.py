"""Gemini's generateContent."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Any

from ..answers import Generation
from ..conversation import Refusal, Request, ToolCall, Turn
from ..http import dump
from ..logprobs import alternatives_wanted, ranking
from .base import ANY_OBJECT, SLOT, Format, Steps, fill, parsed_arguments, sign, text_of

_FINISH_REASONS = {"stop": "STOP", "tool_calls": "STOP", "length": "MAX_TOKENS", "content_filter": "SAFETY"}
_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    529: "UNAVAILABLE",
}
_SIGNATURE = sign("thought")
_SCHEMA_FIELDS = ("parametersJsonSchema", "parameters_json_schema", "parameters")


class Gemini(Format):
    def parse(self, body: dict[str, Any]) -> Request:
        model, _, method = self.http.path.rpartition("/")[2].rpartition(":")
        stream = method == "streamGenerateContent"
        if stream and self.http.query.get("alt") != "sse":
            raise Refusal(400, "The simulator streams only with ?alt=sse.")
        system = body.get("systemInstruction")
        turns = [Turn("system", text_of(system["parts"]))] if system else []
        # Google's SDK sends each chunk of a reply back as a message of its own.
        for role, contents in groupby(body["contents"], lambda content: content.get("role") or "user"):
            messages = [content["parts"] for content in contents]
            for parts in [list(chain(*messages))] if role == "model" else messages:
                turns += _turns(role, parts)
        tools = {
            function["name"]: next((function[field] for field in _SCHEMA_FIELDS if field in function), None)
            for tool in body.get("tools") or ()
            for function in tool.get("functionDeclarations", ())
        }
        config = _camel_cased(body.get("generationConfig") or body.get("generation_config"))
        request = Request(
            "gemini",
            body,
            model,
            turns,
            tools,
            config.get("maxOutputTokens"),
            stream,
            tool_choice=_tool_choice((body.get("toolConfig") or {}).get("functionCallingConfig") or {}),
            schema=_schema(config),
            top_logprobs=alternatives_wanted(config.get("responseLogprobs"), config.get("logprobs")),
        )
        if any(turn.tool_calls and not turn.signed for turn in request.since_prompt):
            raise Refusal(400, "Function call is missing a thought_signature in functionCall parts.")
        return request

    def adapt(self, generation: Generation) -> None:
        """A call arrives whole or not at all."""
        for call in generation.calls:
            call.fragments = [call.arguments]
        if generation.finish_reason == "length":
            generation.calls = [call for call in generation.calls if parsed_arguments(call.arguments)]

    def steps(self, generation: Generation) -> Steps:
        def chunk(part: dict[str, Any], scored: Sequence[str] = (), *, last: bool = False) -> bytes:
            return b"data: %b\r\n\r\n" % dump(self._response(generation, [part], scored, last))

        yield b""
        yield from fill(chunk({"text": SLOT, "thought": True}), generation.reasoning)
        if self.request.top_logprobs is None:
            yield from fill(chunk({"text": SLOT}), generation.text)
        else:
            yield from (chunk({"text": token}, [token]) for token in generation.text)
        yield from map(chunk, _call_parts(generation))
        yield chunk(_text_part(generation, ""), last=True)

    def whole(self, generation: Generation) -> dict[str, Any]:
        parts: list[dict[str, Any]] = []
        if generation.reasoning:
            parts.append({"text": "".join(generation.reasoning), "thought": True})
        if generation.text:
            parts.append(_text_part(generation, "".join(generation.text)))
        return self._response(generation, [*parts, *_call_parts(generation)], generation.text, True)

    def _response(
        self, generation: Generation, parts: list[dict[str, Any]], scored: Sequence[str], last: bool
    ) -> dict[str, Any]:
        candidate: dict[str, Any] = {"content": {"parts": parts, "role": "model"}, "index": 0}
        usage = {"promptTokenCount": generation.input_tokens, "totalTokenCount": generation.input_tokens}
        if scored and self.request.top_logprobs is not None:
            candidate["logprobsResult"] = _logprobs(scored, self.request.top_logprobs)
        if generation.cached_tokens:
            usage["cachedContentTokenCount"] = generation.cached_tokens
        if last:
            candidate["finishReason"] = _FINISH_REASONS.get(
                generation.finish_reason, generation.finish_reason
            )
            usage["candidatesTokenCount"] = generation.output_tokens - len(generation.reasoning)
            usage["totalTokenCount"] += generation.output_tokens
            if generation.reasoning:
                usage["thoughtsTokenCount"] = len(generation.reasoning)
        return {
            "candidates": [candidate],
            "usageMetadata": usage,
            "modelVersion": self.request.model,
            "responseId": generation.id[:23],
        }

    @classmethod
    def error(cls, refusal: Refusal) -> dict[str, Any]:
        status = _STATUSES.get(refusal.status, "INTERNAL")
        error: dict[str, Any] = {"code": refusal.status, "message": refusal.message, "status": status}
        if refusal.code:
            error["details"] = [{"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": refusal.code}]
        return {"error": error}

    @classmethod
    def models(cls, names: list[str]) -> dict[str, Any]:
        methods = {"supportedGenerationMethods": ["generateContent"]}
        return {"models": [{"name": f"models/{name}", "displayName": name, **methods} for name in names]}

    def error_event(self, refusal: Refusal) -> bytes:
        """Bare JSON, with no `data:` before it."""
        return json.dumps(self.error(refusal), indent=2).encode() + b"\n"


def _camel_cased(fields: dict[str, Any] | None) -> dict[str, Any]:
    """Gemini takes each field in either case."""
    return {re.sub("_.", lambda at: at[0][1].upper(), name): value for name, value in (fields or {}).items()}


def _schema(config: dict[str, Any]) -> Any:
    formats = config.get("responseFormat") or []
    schemas = [config.get("responseJsonSchema"), config.get("responseSchema")]
    schemas += [
        each.get("text", {}).get("schema") for each in ([formats] if isinstance(formats, dict) else formats)
    ]
    otherwise = ANY_OBJECT if config.get("responseMimeType") == "application/json" else None
    return next((schema for schema in schemas if schema is not None), otherwise)


def _tool_choice(config: dict[str, Any]) -> str:
    mode = config.get("mode", "").upper()
    if mode == "ANY":
        return str(next(iter(config.get("allowedFunctionNames") or ()), "required"))
    return "none" if mode == "NONE" else "auto"


def _logprobs(tokens: Sequence[str], count: int) -> dict[str, Any]:
    ranked = [
        [{"token": text, "logProbability": logprob} for text, logprob in ranking(token, count)]
        for token in tokens
    ]
    chosen = {"chosenCandidates": [candidates[0] for candidates in ranked]}
    return {**chosen, "topCandidates": [{"candidates": each} for each in ranked]} if count else chosen


def _turns(role: str, parts: list[dict[str, Any]]) -> Iterator[Turn]:
    turn = Turn({"user": "user", "model": "assistant"}[role])
    turn.text = text_of([part for part in parts if not part.get("thought")])
    for part in parts:
        signature = part.get("thoughtSignature")
        if signature not in (None, _SIGNATURE, "skip_thought_signature_validator"):
            raise Refusal(400, "Corrupted thought signature.")
        # Results are matched to calls by name, since ids are optional.
        if call := part.get("functionCall"):
            turn.signed |= bool(signature) and not turn.tool_calls
            turn.tool_calls.append(ToolCall(call["name"], call.get("args", {}), call["name"]))
        elif result := part.get("functionResponse"):
            yield Turn("tool", dump(result["response"]).decode(), call_id=result["name"])
    if not parts or any("functionResponse" not in part for part in parts):
        yield turn


def _text_part(generation: Generation, text: str) -> dict[str, Any]:
    signed = generation.reasoning and not generation.calls
    return {"text": text, "thoughtSignature": _SIGNATURE} if signed else {"text": text}


def _call_parts(generation: Generation) -> Iterator[dict[str, Any]]:
    for index, call in enumerate(generation.calls):
        function = {"name": call.name, "args": parsed_arguments(call.arguments)}
        part = {"functionCall": {**function, "id": call.id} if call.id else function}
        yield part if index else {**part, "thoughtSignature": _SIGNATURE}
