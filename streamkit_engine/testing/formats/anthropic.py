"""Anthropic Messages."""

from collections.abc import Iterator
from typing import Any

from ..answers import Generation
from ..conversation import Refusal, Request, ToolCall, Turn
from .base import SLOT, Format, Steps, event, fill, in_steps, parsed_arguments, schema_of, sign, text_of

_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
_DIRECT = {"type": "direct"}
# For each kind of block: the type of its deltas, their field, and the block's fields when it starts.
_STREAMED: dict[str, tuple[str, str, dict[str, Any]]] = {
    "thinking": ("thinking_delta", "thinking", {"thinking": "", "signature": ""}),
    "text": ("text_delta", "text", {"text": ""}),
    "tool_use": ("input_json_delta", "partial_json", {"input": {}}),
    "server_tool_use": ("input_json_delta", "partial_json", {}),
}


def _event(type: str, **fields: Any) -> bytes:
    return event({"type": type, **fields}, named=True)


class Anthropic(Format):
    keep_alive = _event("ping")
    call_prefix = "toolu_"

    def parse(self, body: dict[str, Any]) -> Request:
        if body.get("max_tokens") is None:
            raise Refusal(400, "max_tokens: Field required")
        turns = [Turn("system", text_of(body["system"]))] if body.get("system") else []
        turns += [turn for message in body["messages"] for turn in _turns(message)]
        tools = {
            tool["name"]: tool["input_schema"] for tool in body.get("tools") or () if "input_schema" in tool
        }
        choice = body.get("tool_choice") or {"type": "auto"}
        request = Request(
            "anthropic",
            body,
            body["model"],
            turns,
            tools,
            body["max_tokens"],
            bool(body.get("stream")),
            tool_choice=choice.get("name") or {"any": "required"}.get(choice["type"], choice["type"]),
            schema=schema_of((body.get("output_config") or {}).get("format") or body.get("output_format")),
        )
        if request.prefix and not request.told_to_continue:
            if request.prefix[-1].isspace():
                raise Refusal(400, "messages: final assistant content cannot end with trailing whitespace")
            if (body.get("thinking") or {}).get("type", "disabled") != "disabled":
                raise Refusal(400, "messages: a final assistant message cannot be prefilled with thinking on")
        return self.require_reasoning(request)

    def steps(self, generation: Generation) -> Steps:
        opening = _event("message_start", message=self._message(generation, [], None, 1))
        return in_steps(opening + self.keep_alive, _parts(generation))

    def whole(self, generation: Generation) -> dict[str, Any]:
        content = [block for block, _ in _blocks(generation)]
        return self._message(generation, content, _stop_reason(generation), generation.output_tokens)

    def _message(
        self, generation: Generation, content: list[Any], stop_reason: str | None, output_tokens: int
    ) -> dict[str, Any]:
        return {
            "model": self.request.model,
            "id": f"msg_{generation.id[:24]}",
            "type": "message",
            "role": "assistant",
            "content": content,
            **_stop(stop_reason),
            "usage": {
                **_usage(generation, output_tokens),
                "cache_creation": {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 0},
                "service_tier": "standard",
                "inference_geo": None,
            },
        }

    @classmethod
    def models(cls, names: list[str]) -> dict[str, Any]:
        alike = {"type": "model", "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
        listed = [{"id": name, "display_name": name, **alike} for name in names]
        first, last = (names[0], names[-1]) if names else (None, None)
        return {"data": listed, "has_more": False, "first_id": first, "last_id": last}

    @classmethod
    def error(cls, refusal: Refusal) -> dict[str, Any]:
        kind = _ERROR_TYPES.get(
            refusal.status, "invalid_request_error" if refusal.status < 500 else "api_error"
        )
        error: dict[str, Any] = {"type": kind, "message": refusal.message}
        if refusal.code == "insufficient_quota":
            error["details"] = {"error_code": "enforced_spend_limit_reached"}
        return {"type": "error", "error": error, "request_id": None}

    def error_event(self, refusal: Refusal) -> bytes:
        return event(self.error(refusal), named=True)


def _turns(message: dict[str, Any]) -> Iterator[Turn]:
    role, content = message["role"], message["content"]
    if role not in ("user", "assistant"):
        raise Refusal(400, f"messages: Unexpected role {role!r}.")
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    turn = Turn(role, text_of(blocks), paused=bool(blocks) and blocks[-1]["type"] == "server_tool_use")
    for block in blocks:
        match block["type"]:
            case "text" if not block["text"]:
                raise Refusal(400, "messages: text content blocks must be non-empty")
            case "thinking":
                if block.get("signature") != sign(block["thinking"]):
                    raise Refusal(400, "messages: Invalid `signature` in `thinking` block")
                turn.signed = True
            case "tool_use":
                if not isinstance(block["input"], dict):
                    raise Refusal(400, "messages: tool_use.input: Input should be a valid dictionary")
                turn.tool_calls.append(ToolCall(block["name"], block["input"], block["id"]))
            case "tool_result":
                yield Turn("tool", text_of(block.get("content")), call_id=block["tool_use_id"])
    if not blocks or any(block["type"] != "tool_result" for block in blocks):
        yield turn


def _blocks(generation: Generation) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Each finished block, with its deltas."""
    if thinking := "".join(generation.reasoning):
        yield {"type": "thinking", "thinking": thinking, "signature": sign(thinking)}, generation.reasoning
    if generation.text:
        yield {"type": "text", "text": "".join(generation.text), "citations": None}, generation.text
    for call in generation.calls:
        block = {
            "type": "tool_use",
            "id": call.id,
            "name": call.name,
            "input": parsed_arguments(call.arguments),
            "caller": _DIRECT,
        }
        yield block, call.fragments
    if generation.finish_reason == "pause_turn":
        # A real turn pauses on a tool that the provider runs, which is what tells it from a prefill.
        id = f"srvtoolu_{generation.id[:24]}"
        search = {"name": "web_search", "input": {"query": "more"}, "caller": _DIRECT}
        yield {"type": "server_tool_use", "id": id, **search}, []


def _parts(generation: Generation) -> Iterator[bytes | Iterator[bytes]]:
    for index, (block, deltas) in enumerate(_blocks(generation)):
        kind, field, empty = _STREAMED[block["type"]]
        yield _event("content_block_start", index=index, content_block={**block, **empty})
        yield fill(_event("content_block_delta", index=index, delta={"type": kind, field: SLOT}), deltas)
        if signature := block.get("signature"):
            delta = {"type": "signature_delta", "signature": signature}
            yield _event("content_block_delta", index=index, delta=delta)
        yield _event("content_block_stop", index=index)
    stop = _stop(_stop_reason(generation))
    yield _event("message_delta", delta=stop, usage=_usage(generation, generation.output_tokens))
    yield _event("message_stop")


def _stop_reason(generation: Generation) -> str:
    return _STOP_REASONS.get(generation.finish_reason, generation.finish_reason)


def _stop(reason: str | None) -> dict[str, Any]:
    return {"stop_reason": reason, "stop_sequence": None, "stop_details": None, "container": None}


def _usage(generation: Generation, output_tokens: int) -> dict[str, Any]:
    return {
        "input_tokens": generation.input_tokens - generation.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": generation.cached_tokens,
        "output_tokens": output_tokens,
        "output_tokens_details": {"thinking_tokens": min(len(generation.reasoning), output_tokens)},
        "server_tool_use": None,
    }
