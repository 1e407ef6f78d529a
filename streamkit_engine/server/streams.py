"""The routes of one stream."""

from typing import Any
from uuid import uuid4

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ..batch.result_row import output_row
from ..chunks import Approval
from ..journal.store import Record
from ..queue.approval import approval_key, decision
from ..state import StreamState
from ..workers.params import FOR_ANYONE, check_params
from ..workers.service import Job
from .access import Action
from .context import Routes
from .events import event_stream
from .ids import new_id, stored_id
from .wire import json_response, read_json


class _Submission(msgspec.Struct, forbid_unknown_fields=True):
    id: str | None = None
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    params: dict[str, Any] = {}
    source: str | None = None

    def job(self) -> Job:
        if self.source is None:
            check_params(self.params, FOR_ANYONE)
        if self.prompt is not None and self.messages is not None:
            raise HTTPException(400, "give either prompt or messages, not both")
        if self.prompt and self.prompt.strip():
            return Job([{"role": "user", "content": self.prompt}], self.params, self.source)
        if not (self.messages or self.source):
            raise HTTPException(400, "give a prompt or messages, not empty")
        for number, message in enumerate(self.messages or (), 1):
            if not isinstance(message.get("role", message.get("type")), str):  # Responses items have a type
                raise HTTPException(400, f"message {number} has no role")
        return Job(self.messages or [], self.params, self.source)


class _Answer(msgspec.Struct, forbid_unknown_fields=True):
    approved: bool
    reason: str | None = None


class StreamRoutes(Routes):
    async def submit(self, request: Request) -> Response:
        submission = await read_json(request, _Submission, self.max_body_bytes)
        id = uuid4().hex if submission.id is None else new_id(submission.id)
        # The reply shows the stream, which may be there already.
        await self.guard.require(request, "submit", id)
        await self.guard.require(request, "read", id)
        wants_events = "text/event-stream" in request.headers.get("accept", "")
        if wants_events and submission.id is None:
            raise HTTPException(400, "give an id, or a reconnection would start another stream")
        created = await self.service.submit(id, submission.job())
        if wants_events:
            return await self._events(request, id)
        return json_response(_row(await self.record(id)), 201 if created else 200)

    async def get(self, request: Request) -> Response:
        return json_response(_row(await self.record(await self._id(request, "read"))))

    async def events(self, request: Request) -> Response:
        return await self._events(request, await self._id(request, "read"))

    async def abort(self, request: Request) -> Response:
        id = await self._id(request, "abort")
        if not (aborted := await self.service.abort(id)):
            await self.record(id)
        return json_response({"id": id, "aborted": aborted})

    async def approvals(self, request: Request) -> Response:
        record = await self.record(await self._id(request, "read"))
        state = StreamState(record.entry.chunks)
        calls = {call.id: {"id": call.id, "name": call.name, "args": call.args} for call in state.tool_calls}
        waiting = [
            {"id": approval.id, "title": approval.title, "call": calls.get(approval.call_id or "")}
            for approval in _approvals(record)
            if _is_open(record, approval.id)
        ]
        return json_response({"approvals": waiting})

    async def answer(self, request: Request) -> Response:
        id, approval = await self._id(request, "approve"), request.path_params["approval"]
        answer = await read_json(request, _Answer, self.max_body_bytes)
        record = await self.record(id)
        # An answer given ahead would approve a call that nobody has seen.
        if all(asked.id != approval for asked in _approvals(record)):
            raise HTTPException(404, f"stream {id!r} has not asked for the approval {approval!r}")
        told = decision(answer.approved, answer.reason)
        if not (
            _is_open(record, approval) and await self.service.tell(id, approval_key(approval).name, told)
        ):
            raise HTTPException(409, "this approval has been answered already, or its stream has finished")
        return Response(status_code=204)

    async def _id(self, request: Request, action: Action) -> str:
        id = stored_id(request.path_params["id"])
        await self.guard.require(request, action, id)
        return id

    async def _events(self, request: Request, id: str) -> Response:
        last_id = request.headers.get("last-event-id", "")
        return event_stream(self.service, await self.record(id), last_id, self.keep_alive)


def _row(record: Record) -> dict[str, Any]:
    entry = record.entry
    return output_row(entry.id, entry.status, entry.attempts, StreamState(entry.chunks))


def _approvals(record: Record) -> list[Approval]:
    return [chunk for chunk in StreamState(record.entry.chunks).attachments if type(chunk) is Approval]


def _is_open(record: Record, approval: str) -> bool:
    return not record.entry.status.finished and approval_key(approval).name not in (record.entry.memo or {})
