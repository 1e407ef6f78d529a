"""OpenAI Responses."""

import time
from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import Any

from ..answers import Generation
from ..conversation import Refusal, Request, ToolCall, Turn
from ..logprobs import alternatives_wanted, in_openai_form
from .base import (
    SLOT,
    Format,
    Steps,
    event,
    in_steps,
    openai_tool_choice,
    parsed_arguments,
    quote,
    schema_of,
    sign,
    template,
    text_of,
)

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_LOGPROBS = "message.output_text.logprobs"
# A response repeats these settings of its request, or else their defaults.
_SETTINGS: dict[str, Any] = {
    "background": False,
    "frequency_penalty": 0,
    "instructions": None,
    "max_output_tokens": None,
    "max_tool_calls": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "presence_penalty": 0,
    "previous_response_id": None,
    "prompt_cache_key": None,
    "safety_identifier": None,
    "store": True,
    "temperature": 1,
    "tool_choice": "auto",
    "top_logprobs": 0,
    "top_p": 1,
    "truncation": "disabled",
}


class OpenAIResponses(Format):
    _sequence_number = -1

    def parse(self, body: dict[str, Any]) -> Request:
        if body.get("background") and body.get("store") is False:
            raise Refusal(400, "Background mode requires store to be true.")
        if body.get("previous_response_id"):
            raise Refusal(400, "The simulator does not support previous_response_id; send the history.")
        turns = [Turn("system", body["instructions"])] if body.get("instructions") else []
        items = body["input"]
        for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
            _add_item(turns, item, stored=body.get("store") is not False)
        functions = [tool for tool in body.get("tools") or () if tool["type"] == "function"]
        request = Request(
            "openai-responses",
            body,
            body["model"],
            turns,
            {function["name"]: function.get("parameters") for function in functions},
            body.get("max_output_tokens"),
            bool(body.get("stream")),
            tool_choice=openai_tool_choice(body.get("tool_choice")),
            schema=schema_of((body.get("text") or {}).get("format")),
            top_logprobs=alternatives_wanted(
                _LOGPROBS in (body.get("include") or ()), body.get("top_logprobs")
            ),
        )
        self._settings = _settings(body)
        return self.require_reasoning(request)

    def steps(self, generation: Generation) -> Steps:
        numbers = count()
        started = self.unfinished(generation, "in_progress")
        opening = self._event(numbers, "created", response=started)
        opening += self._event(numbers, "in_progress", response=started)
        return in_steps(opening, self._parts(generation, numbers))

    def _event(self, numbers: Iterator[int], type: str, **fields: Any) -> bytes:
        self._sequence_number = next(numbers)
        return event(
            {"type": f"response.{type}", "sequence_number": self._sequence_number, **fields}, named=True
        )

    def _deltas(self, numbers: Iterator[int], type: str, tokens: list[str], **fields: Any) -> Iterator[bytes]:
        data = {"type": f"response.{type}.delta", "sequence_number": SLOT, **fields, "delta": SLOT}
        pattern = template(event({**data, "obfuscation": "2ajSAGID"}, named=True)).replace(b":%b", b":%d", 1)
        for token, self._sequence_number in zip(tokens, numbers, strict=False):
            yield pattern % (self._sequence_number, quote(token))

    def _scored_deltas(self, numbers: Iterator[int], part: dict[str, Any], **where: Any) -> Iterator[bytes]:
        for entry in part["logprobs"]:
            yield self._event(numbers, "output_text.delta", **where, delta=entry["token"], logprobs=[entry])

    def _parts(self, generation: Generation, numbers: Iterator[int]) -> Iterator[bytes | Iterator[bytes]]:
        for index, (item, tokens) in enumerate(_items(generation, self.request.top_logprobs)):
            where = {"item_id": item["id"], "output_index": index}
            if item["type"] == "function_call":
                empty = {**item, "status": "in_progress", "arguments": ""}
                yield self._event(numbers, "output_item.added", output_index=index, item=empty)
                yield self._deltas(numbers, "function_call_arguments", tokens, **where)
                done = {"name": item["name"], "arguments": item["arguments"]}
                yield self._event(numbers, "function_call_arguments.done", **where, **done)
            else:
                if item["type"] == "reasoning":
                    field, part_event, text_event = (
                        "summary",
                        "reasoning_summary_part",
                        "reasoning_summary_text",
                    )
                    empty, extra = {"id": item["id"], "type": "reasoning", "summary": []}, {}
                else:
                    field, part_event, text_event = "content", "content_part", "output_text"
                    empty, extra = {**item, "status": "in_progress", "content": []}, {"logprobs": list[Any]()}
                where[f"{field}_index"] = 0
                part = item[field][0]
                yield self._event(numbers, "output_item.added", output_index=index, item=empty)
                yield self._event(numbers, f"{part_event}.added", **where, part={**part, "text": "", **extra})
                if part.get("logprobs"):
                    yield self._scored_deltas(numbers, part, **where)
                    extra = {"logprobs": part["logprobs"]}
                else:
                    yield self._deltas(numbers, text_event, tokens, **where, **extra)
                yield self._event(numbers, f"{text_event}.done", **where, text=part["text"], **extra)
                yield self._event(numbers, f"{part_event}.done", **where, part=part)
            yield self._event(numbers, "output_item.done", output_index=index, item=item)
        response = self.whole(generation)
        yield self._event(numbers, response["status"], response=response)

    def whole(self, generation: Generation) -> dict[str, Any]:
        reason = _INCOMPLETE.get(generation.finish_reason)
        return {
            **self.unfinished(generation, "incomplete" if reason else "completed"),
            "completed_at": None if reason else int(time.time()),
            "incomplete_details": {"reason": reason} if reason else None,
            "output": [item for item, _ in _items(generation, self.request.top_logprobs)],
            "usage": {
                "input_tokens": generation.input_tokens,
                "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": generation.output_tokens,
                "output_tokens_details": {"reasoning_tokens": len(generation.reasoning)},
                "total_tokens": generation.input_tokens + generation.output_tokens,
            },
        }

    def unfinished(self, generation: Generation, status: str) -> dict[str, Any]:
        return {
            "id": response_id(generation),
            "object": "response",
            "created_at": self._created_at,
            "completed_at": None,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "model": self.request.model,
            "output": [],
            "service_tier": "default",
            "usage": None,
            **self._settings,
        }

    @cached_property
    def _created_at(self) -> int:
        return int(time.time())

    def error_event(self, refusal: Refusal) -> bytes:
        error = self.error(refusal)["error"]
        fields = {"code": error["code"] or error["type"], "message": refusal.message, "param": None}
        return event({"type": "error", "sequence_number": self._sequence_number + 1, **fields}, named=True)


def response_id(generation: Generation) -> str:
    return f"resp_{generation.id[:50]}"


def _settings(body: dict[str, Any]) -> dict[str, Any]:
    function = {"description": None, "parameters": None, "strict": False}
    return {
        **{name: default if body.get(name) is None else body[name] for name, default in _SETTINGS.items()},
        "reasoning": {"effort": None, "summary": None, **(body.get("reasoning") or {})},
        "text": {"format": {"type": "text"}, **(body.get("text") or {})},
        "tools": [
            function | tool if tool["type"] == "function" else tool for tool in body.get("tools") or ()
        ],
    }


def _add_item(turns: list[Turn], item: dict[str, Any], *, stored: bool) -> None:
    kind = item.get("type", "message")
    if kind == "function_call_output":
        turns.append(Turn("tool", text_of(item["output"]), call_id=item["call_id"]))
        return
    if kind == "message" and item["role"] != "assistant":
        turns.append(Turn(item["role"], text_of(item["content"])))
        return
    # The items of one reply follow each other and make one turn.
    if not turns or turns[-1].role != "assistant":
        turns.append(Turn("assistant"))
    turn = turns[-1]
    if kind == "message":
        turn.text += text_of(item["content"])
    elif kind == "function_call":
        turn.tool_calls.append(ToolCall(item["name"], parsed_arguments(item["arguments"]), item["call_id"]))
    elif kind == "reasoning":
        encrypted = item.get("encrypted_content")
        if encrypted != sign(item["id"]) and (encrypted or not stored):
            raise Refusal(400, f"The encrypted content for item {item['id']} could not be verified.")
        turn.signed = True


def _items(generation: Generation, top_logprobs: int | None) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Each finished output item, with its deltas."""
    suffix = generation.id[:48]
    item: dict[str, Any]
    if generation.reasoning:
        id = f"rs_{suffix}"
        summary = [{"type": "summary_text", "text": "".join(generation.reasoning)}]
        item = {"id": id, "type": "reasoning", "encrypted_content": sign(id), "summary": summary}
        yield item, generation.reasoning
    cut = generation.finish_reason in _INCOMPLETE
    if generation.text:
        status = "incomplete" if cut and not generation.calls else "completed"
        scores = (
            [] if top_logprobs is None else [in_openai_form(each, top_logprobs) for each in generation.text]
        )
        part = {
            "type": "output_text",
            "annotations": [],
            "logprobs": scores,
            "text": "".join(generation.text),
        }
        item = {"id": f"msg_{suffix}", "type": "message", "status": status, "role": "assistant"}
        yield {**item, "content": [part]}, generation.text
    for index, call in enumerate(generation.calls):
        status = "incomplete" if cut and call is generation.calls[-1] else "completed"
        item = {"id": f"fc_{suffix}{index}", "type": "function_call", "status": status}
        yield {**item, "arguments": call.arguments, "call_id": call.id, "name": call.name}, call.fragments
