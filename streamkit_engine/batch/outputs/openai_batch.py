"""A row as a line of the results of OpenAI's Batch API, so that programs written for those can read it."""

from typing import Any

from ...runtime.json import dumps
from ...state import Status
from ..inputs.records import plain_name
from .shape import Line

_CHAT_REASONS = ("stop", "length", "tool_calls", "content_filter")
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


def batch_result(line: Line) -> dict[str, Any]:
    fields, row = line.fields, line.item.row
    own = next((value for name, value in row.extra.items() if plain_name(name) == "custom_id"), None)
    # It must be unique, and with one model and one sample it is the input's.
    parts = [own or row.id, fields.get("requested_model") if line.item.model else None]
    parts.append(f"sample-{line.item.sample}" if line.item.sample > 1 else None)
    number = line.item.number + 1
    result: dict[str, Any] = {
        "id": f"batch_req_{number}",
        "custom_id": "/".join(str(part) for part in parts if part is not None),
        "response": None,
        "error": None,
    }
    if line.outcome.status is Status.DONE:
        history = line.outcome.history
        is_responses = str(row.extra.get("url")).rstrip("/ ").endswith("/responses") and "body" in row.extra
        body = (_response if is_responses else _completion)(
            line, number, int(history[-1].started if history else 0)
        )
        body["model"] = str(fields["model"]).partition(":")[2]
        result["response"] = {"status_code": 200, "request_id": f"req_{number}", "body": body}
    else:
        error = fields["error"] or {"type": "pending", "message": "the run ended before this row did"}
        result["error"] = {"code": error["type"], "message": error["message"]}
    return result


def _arguments(call: dict[str, Any]) -> str:
    return str(call.get("raw_args") or dumps(call["args"]))


def _completion(line: Line, number: int, created: int) -> dict[str, Any]:
    fields, usage = line.fields, line.outcome.state.usage
    refusal, calls = line.outcome.state.done and line.outcome.state.done.refusal, fields["tool_calls"]
    message = {
        "role": "assistant",
        "content": fields["text"] or (None if calls or refusal else ""),
        "refusal": refusal,
    }
    if calls:
        message["tool_calls"] = [
            {
                "id": call["id"],
                "type": "function",
                "function": {"name": call["name"], "arguments": _arguments(call)},
            }
            for call in calls
        ]
    if fields["reasoning"]:
        message["reasoning_content"] = fields["reasoning"]
    logprobs = fields.get("logprobs")
    reason = fields["finish_reason"]
    # Its readers take `stop` for a whole answer, which one that paused or ran out of steps is not.
    reason = reason if reason in _CHAT_REASONS else "length" if reason in ("pause", "max_steps") else "stop"
    choice = {"index": 0, "message": message, "finish_reason": reason}
    return {
        "id": f"chatcmpl-{number}",
        "object": "chat.completion",
        "created": created,
        "choices": [choice | {"logprobs": logprobs and {"content": logprobs}}],
        "usage": {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.input_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        },
    }


def _response(line: Line, number: int, created: int) -> dict[str, Any]:
    fields, usage, params = line.fields, line.outcome.state.usage, line.item.row.params
    incomplete = _INCOMPLETE.get(fields["finish_reason"])
    status = "incomplete" if incomplete else "completed"
    content = [{"type": "output_text", "text": fields["text"], "annotations": []}] * bool(fields["text"])
    content += [{"type": "refusal", "refusal": fields.get("refusal")}] * ("refusal" in fields)
    message = {
        "type": "message",
        "id": f"msg_{number}",
        "role": "assistant",
        "status": status,
        "content": content,
    }
    calls = [
        {"type": "function_call", "call_id": call["id"], "name": call["name"], "arguments": _arguments(call)}
        for call in fields["tool_calls"]
    ]
    return {
        "id": f"resp_{number}",
        "object": "response",
        "created_at": created,
        "status": status,
        "incomplete_details": incomplete and {"reason": incomplete},
        "output": [message] * bool(content) + calls,
        "parallel_tool_calls": params.get("parallel_tool_calls", True),
        "tool_choice": params.get("tool_choice", "auto"),
        "tools": params.get("tools", []),
        "usage": {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "total_tokens": usage.input_tokens + usage.output_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.cached_tokens,
                "cache_write_tokens": usage.cache_write_tokens,
            },
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        },
    }
