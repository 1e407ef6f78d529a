"""The JSON row that stands for a stream in `streamkit run`'s output and over HTTP."""

from typing import Any

import msgspec

from ..state import Status, StreamState


def output_row(id: object, status: Status, attempts: int, state: StreamState) -> dict[str, Any]:
    """Fields that few rows have are there only when they are set."""
    done, error = state.done, state.error if status is Status.ERROR else None
    calls = state.tool_calls
    row: dict[str, Any] = {
        "id": id,
        "status": status.value,
        "text": state.text,
        "reasoning": state.reasoning,
        "tool_calls": calls_to_run(state) if done and calls else [],
        "finish_reason": done.finish_reason if done else None,
        "usage": {"input_tokens": state.usage.input_tokens, "output_tokens": state.usage.output_tokens},
        "attempts": attempts,
        "error": error and {"type": error.kind, "message": str(error.exception())},
        "model": done.model if done else None,
    }
    if done:
        if done.output is not None:
            row["output"] = done.output
        if done.refusal:
            row["refusal"] = done.refusal
        if done.stitched:
            row["stitched"] = True
    if state.attachments and state.sources:
        row["sources"] = state.sources
    if state.logprobs:
        row["logprobs"] = msgspec.to_builtins(state.logprobs)
    if calls and (unknown := [call for call in calls if call.outcome_unknown]):
        row["unknown_outcomes"] = [{"id": call.id, "name": call.name, "args": call.args} for call in unknown]
    return row


def calls_to_run(state: StreamState) -> list[dict[str, Any]]:
    return [
        {"id": call.id, "name": call.name, "args": call.args}
        | ({} if call.raw_args is None else {"raw_args": call.raw_args})
        for call in state.tool_calls
        if not (call.server or call.status == "success" or call.error is not None)
    ]
