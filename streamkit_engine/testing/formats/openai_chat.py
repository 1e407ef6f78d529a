"""OpenAI Chat Completions, with the tool-fragment habits of the vendors that imitate it."""

import time
from collections.abc import Iterator
from typing import Any

from ..answers import Call, Generation
from ..conversation import Request, ToolCall, Turn
from ..faults import FaultKind
from .base import DONE, SLOT, Format, Steps, event, fill, parsed_arguments, text_of


class OpenAIChat(Format):
    def parse(self, body: dict[str, Any]) -> Request:
        functions = [tool["function"] for tool in body.get("tools") or () if "function" in tool]
        deployment = self.http.path.partition("/deployments/")[2].partition("/")[0]
        return Request(
            "openai-chat",
            body,
            deployment or body["model"],
            [_turn(message) for message in body["messages"]],
            {function["name"]: function.get("parameters") for function in functions},
            body.get("max_completion_tokens") or body.get("max_tokens"),
            bool(body.get("stream")),
        )

    def steps(self, generation: Generation) -> Steps:
        envelope = self._envelope(generation, "chat.completion.chunk")

        def chunk(delta: dict[str, Any], finish_reason: str | None = None) -> bytes:
            choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
            return event({**envelope, "choices": [choice], "usage": None, "obfuscation": generation.id[:8]})

        yield chunk({"role": "assistant", "content": "", "refusal": None})
        if generation.reasoning:
            yield from fill(chunk({"reasoning_content": SLOT}), generation.reasoning)
        yield from fill(chunk({"content": SLOT}), generation.text)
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
        message: dict[str, Any] = {"role": "assistant", "content": "".join(generation.text), "refusal": None}
        if generation.reasoning:
            message["reasoning_content"] = "".join(generation.reasoning)
        if generation.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [_call(call, call.arguments) for call in generation.calls]
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": generation.finish_reason}
        envelope = self._envelope(generation, "chat.completion")
        return {**envelope, "choices": [choice], "usage": _usage(generation)}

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
    return Turn(message["role"], text_of(message.get("content")), calls, message.get("tool_call_id"))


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
        "prompt_tokens_details": {"cached_tokens": 0, "audio_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": len(generation.reasoning), "audio_tokens": 0},
    }
