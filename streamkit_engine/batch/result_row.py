"""The JSON row that stands for a stream in `streamkit run`'s output and over HTTP."""

from typing import Any

from ..state import Status, StreamState


def output_row(id: object, status: Status, attempts: int, state: StreamState) -> dict[str, Any]:
    done, error = state.done, state.error if status is Status.ERROR else None
    row = {
        "id": id,
        "status": status.value,
        "text": state.text,
        "reasoning": state.reasoning,
        "tool_calls": _calls_to_run(state) if done else [],
        "finish_reason": done.finish_reason if done else None,
        "usage": {"input_tokens": state.usage.input_tokens, "output_tokens": state.usage.output_tokens},
        "attempts": attempts,
        "error": error and {"type": error.kind, "message": str(error.exception())},
        "model": done.model if done else None,
    }
    rare = {"refusal": done and done.refusal, "stitched": done and done.stitched, "sources": state.sources}
    rare["unknown_outcomes"] = [
        {"id": call.id, "name": call.name, "args": call.args}
        for call in state.tool_calls
        if call.outcome_unknown
    ]
    return row | {name: value for name, value in rare.items() if value}


def _calls_to_run(state: StreamState) -> list[dict[str, Any]]:
    return [
        {"id": call.id, "name": call.name, "args": call.args}
        | ({} if call.raw_args is None else {"raw_args": call.raw_args})
        for call in state.tool_calls
        if not (call.server or call.status == "success" or call.error is not None)
    ]
