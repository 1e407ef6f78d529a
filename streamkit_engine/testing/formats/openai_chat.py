"""OpenAI Chat Completions, with the tool-fragment habits of the vendors that imitate it."""

import json
import time
from collections.abc import Iterator
from typing import Any

from ..answers import Call, Generation
from ..conversation import Refusal, Request, ToolCall, Turn
from ..faults import FaultKind
from ..logprobs import alternatives_wanted, in_openai_form
from .base import (
    DONE,
    SLOT,
    Format,
    Steps,
    event,
    fill,
    openai_tool_choice,
    parsed_arguments,
    schema_of,
    text_of,
)


class OpenAIChat(Format):
    def parse(self, body: dict[str, Any]) -> Request:
        functions = [tool["function"] for tool in body.get("tools") or () if "function" in tool]
        deployment = self.http.path.partition("/deployments/")[2].partition("/")[0]
        request = Request(
            "openai-chat",
            body,
            deployment or body["model"],
            [_turn(message) for message in body["messages"]],
            {function["name"]: function.get("parameters") for function in functions},
            body.get("max_completion_tokens") or body.get("max_tokens"),
            bool(body.get("stream")),
            tool_choice=openai_tool_choice(body.get("tool_choice")),
            schema=_schema(body),
            top_logprobs=alternatives_wanted(body.get("logprobs"), body.get("top_logprobs")),
        )
        if request.reasoning_prefix and self.options.reasoning_prefill != "refuse":
            _choose_what_to_continue(request)
        return request

    def steps(self, generation: Generation) -> Steps:
        envelope = self._envelope(generation, "chat.completion.chunk")

        def chunk(delta: dict[str, Any], finish_reason: str | None = None, logprobs: Any = None) -> bytes:
            choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
            return event({**envelope, "choices": [choice], "usage": None, "obfuscation": generation.id[:8]})

        yield chunk({"role": "assistant", "content": "", "refusal": None})
        if generation.reasoning:
            yield from fill(chunk({"reasoning_content": SLOT}), generation.reasoning)
        if self.request.top_logprobs is None:
            yield from fill(chunk({"content": SLOT}), generation.text)
        else:
            yield from (chunk({"content": token}, None, self._logprobs([token])) for token in generation.text)
        for index, call in enumerate(generation.calls):
            for step in _call_steps(call, index, generation.quirks):
                yield b"".join(chunk({"tool_calls": fragments}) for fragments in step)
        stop = FaultKind.TOOL_FINISH_STOP in generation.quirks and generation.finish_reason == "tool_calls"
        ending = chunk({}, "stop" if stop else generation.finish_reason)
        wanted = self.request.body.get("stream_options")
        if isinstance(wanted, dict) and wanted.get("include_usage"):
            ending += event({**envelope, "choices": [], "usage": _usage(generation)})
        yield ending + DONE

    def whole(self, generation: Generation) -> dict[str, Any]:
        message: dict[str, Any] = {
            "role": "assistant",
            "content": "".join(generation.text),
            "refusal": None,
            "annotations": [],
        }
        if generation.reasoning:
            message["reasoning_content"] = "".join(generation.reasoning)
        if generation.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [_call(call, call.arguments) for call in generation.calls]
        logprobs = self._logprobs(generation.text)
        choice = {
            "index": 0,
            "message": message,
            "logprobs": logprobs,
            "finish_reason": generation.finish_reason,
        }
        envelope = self._envelope(generation, "chat.completion")
        return {**envelope, "choices": [choice], "usage": _usage(generation)}

    def _logprobs(self, tokens: list[str]) -> dict[str, Any] | None:
        count = self.request.top_logprobs
        if count is None:
            return None
        return {"content": [in_openai_form(token, count) for token in tokens], "refusal": None}

    def _envelope(self, generation: Generation, kind: str) -> dict[str, Any]:
        return {
            "id": f"chatcmpl-{generation.id[:29]}",
            "object": kind,
            "created": int(time.time()),
            "model": self.request.model,
            "service_tier": "default",
            "system_fingerprint": "fp_simulated0",
        }


def _turn(message: dict[str, Any]) -> Turn:
    calls = [
        ToolCall(call["function"]["name"], parsed_arguments(call["function"]["arguments"]), call["id"])
        for call in message.get("tool_calls") or ()
    ]
    text, reasoning = text_of(message.get("content")), text_of(message.get("reasoning_content"))
    return Turn(message["role"], text, calls, message.get("tool_call_id"), reasoning=reasoning)


def _schema(body: dict[str, Any]) -> Any:
    """OpenAI's field, or else llama.cpp's or vLLM's."""
    if "response_format" in body:
        return schema_of(body["response_format"])
    schema = (
        body.get("json_schema")
        or body.get("guided_json")
        or (body.get("structured_outputs") or {}).get("json")
    )
    return json.loads(schema) if isinstance(schema, str) else schema


def _choose_what_to_continue(request: Request) -> None:
    """As llama.cpp does: the field that the request names, or else the last one that has text."""
    field = request.body.get("continue_final_message")
    if field and request.body.get("add_generation_prompt") is not False:
        raise Refusal(400, "Cannot set both add_generation_prompt and continue_final_message to true.")
    if field == "reasoning_content":
        request.prefix = None
    elif field == "content":
        request.prefix = request.prefix or ""


def _call(call: Call, arguments: str | None) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _call_steps(call: Call, index: int, quirks: frozenset[str]) -> Iterator[list[list[dict[str, Any]]]]:
    """For each fragment of the arguments, the `tool_calls` list of each chunk that is sent with it."""
    place = {"index": index}
    if FaultKind.TOOL_NO_INDEX in quirks:
        place = {}
    elif FaultKind.TOOL_INDEX_ZERO in quirks:
        place = {"index": 0}
    elif FaultKind.TOOL_INDEX_FROM_ONE in quirks:
        place = {"index": index + 1}
    nothing = None if FaultKind.TOOL_NULL_ARGUMENTS in quirks else ""
    start = {**place, **_call(call, nothing)}
    if FaultKind.TOOL_NO_ID in quirks:
        del start["id"]
    omit = call.arguments == "{}" and quirks & {FaultKind.TOOL_NULL_ARGUMENTS, FaultKind.TOOL_EMPTY_ARGUMENTS}
    id = {"id": ""} if FaultKind.TOOL_EMPTY_ID in quirks else {}
    name = {"name": call.name} if FaultKind.TOOL_REPEATED_NAME in quirks else {}
    for number, fragment in enumerate(call.fragments):
        more = {**place, **id, "function": {**name, "arguments": nothing if omit else fragment}}
        if number:
            yield [[more]]
        else:
            yield [[start, more]] if FaultKind.TOOL_INDEX_TWICE in quirks else [[start], [more]]


def _usage(generation: Generation) -> dict[str, Any]:
    return {
        "prompt_tokens": generation.input_tokens,
        "completion_tokens": generation.output_tokens,
        "total_tokens": generation.input_tokens + generation.output_tokens,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens, "audio_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": len(generation.reasoning), "audio_tokens": 0},
    }
