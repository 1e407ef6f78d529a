"""What the routes say of a stored stream. No I/O."""

from typing import Any

from ..agents.approval import denial
from ..batch.result_row import output_row
from ..chunks import Approval
from ..queue.approval import approval_key
from ..queue.journal import Entry
from ..resume.ledger import history, record_key
from ..state import Status, StreamState
from ..workers.runner import runs_tool

_FOR_APPROVAL = "an approval has not been answered"


def row(entry: Entry, trouble: str | None) -> dict[str, Any]:
    """The row of `streamkit run`, and why the stream is waiting, if it is."""
    state = StreamState(entry.chunks)
    found = output_row(entry.id, entry.status, entry.attempts, state)
    waiting = _FOR_APPROVAL if open_approvals(entry, state) else trouble
    return found | {"waiting": waiting} if waiting else found


def details(entry: Entry, trouble: str | None, *, for_operator: bool) -> dict[str, Any]:
    """All but the request and the text, which are large, so that it is cheap to ask for often.

    Only an operator is told each attempt's endpoint and message, which may name the host's own addresses.
    """
    state, memo = StreamState(entry.chunks), entry.memo or {}
    approvals = open_approvals(entry, state)
    answers = [(each, memo.get(approval_key(each.id).name)) for each in asked_approvals(state)]
    return {
        "id": entry.id,
        "status": entry.status,
        "attempts": entry.attempts,
        "waiting": _FOR_APPROVAL if approvals else trouble,
        "finish_reason": state.done and state.done.finish_reason,
        "error": state.error if entry.status is Status.ERROR else None,
        "approvals": approvals,
        "denied_calls": [each.call_id for each, answer in answers if answer is not None and denial(answer)],
        "history": [
            {
                "number": attempt.number,
                "started": attempt.started,
                "ended": attempt.ended,
                "model": attempt.model,
                "endpoint": attempt.endpoint if for_operator else None,
                "outcome": attempt.outcome,
                "message": attempt.message if for_operator else None,
            }
            for attempt in history(memo, entry.attempts)
        ],
    }


def needs_request(entry: Entry) -> bool:
    """It can go on only once a request may be sent: its first, a retry, or an agent's next step."""
    if entry.status is not Status.STREAMING:
        return not entry.status.finished
    between_attempts = record_key(entry.attempts).name in (entry.memo or {})
    return between_attempts and not runs_tool(StreamState(entry.chunks))


def asked_approvals(state: StreamState) -> list[Approval]:
    return [chunk for chunk in state.attachments if type(chunk) is Approval]


def open_approvals(entry: Entry, state: StreamState) -> list[dict[str, Any]]:
    calls = {call.id: {"id": call.id, "name": call.name, "args": call.args} for call in state.tool_calls}
    return [
        {"id": approval.id, "title": approval.title, "call": calls.get(approval.call_id or "")}
        for approval in asked_approvals(state)
        if not entry.status.finished and approval_key(approval.id).name not in (entry.memo or {})
    ]
