"""The routes of one stream."""

from typing import Any
from uuid import uuid4

import msgspec
from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ..journal.folding import pending
from ..queue.approval import approval_key, decision
from ..queue.journal import Entry
from ..state import StreamState
from ..workers.params import FOR_ANYONE, check_params
from ..workers.service import Job
from .access import Action
from .context import Routes
from .details import asked_approvals, details, needs_request, open_approvals, row
from .events import event_stream
from .ids import new_id, stored_id
from .schemas import check_schemas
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
            check_schemas(self.params)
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
        allowed = await self.guard.require(request, "submit", id)
        await self.guard.require(request, "read", id)
        wants_events = "text/event-stream" in request.headers.get("accept", "")
        if wants_events and submission.id is None:
            raise HTTPException(400, "give an id, or a reconnection would start another stream")
        job = replace(submission.job(), tool_data=allowed.tool_data)
        created = await self.service.submit(id, job, max_pending=self.max_pending)
        if wants_events:
            return await self._events(request, id)
        entry = pending(id) if created else (await self.record(id)).entry
        return json_response(row(entry, await self._trouble(request, entry)), 201 if created else 200)

    async def get(self, request: Request) -> Response:
        entry = await self._entry(request)
        return json_response(row(entry, await self._trouble(request, entry)))

    async def details(self, request: Request) -> Response:
        entry = await self._entry(request)
        is_operator = await self.guard.allows(request, "monitor")
        return json_response(details(entry, await self._trouble(request, entry), for_operator=is_operator))

    async def asked(self, request: Request) -> Response:
        """Only what the caller sent: the data for tools is the host's."""
        stored = (await self.record(await self._id(request, "read"))).request
        sent = stored if isinstance(stored, dict) else {}
        return json_response({name: sent[name] for name in ("messages", "params", "source") if name in sent})

    async def events(self, request: Request) -> Response:
        return await self._events(request, await self._id(request, "read"))

    async def abort(self, request: Request) -> Response:
        id = await self._id(request, "abort")
        if not (aborted := await self.service.abort(id)):
            await self.record(id)
        return json_response({"id": id, "aborted": aborted})

    async def retry(self, request: Request) -> Response:
        id = await self._id(request, "submit")
        if not (retried := await self.service.retry(id)):
            await self.record(id)
        return json_response({"id": id, "retried": retried})

    async def approvals(self, request: Request) -> Response:
        entry = await self._entry(request)
        return json_response({"approvals": open_approvals(entry, StreamState(entry.chunks))})

    async def answer(self, request: Request) -> Response:
        id, approval = await self._id(request, "approve"), request.path_params["approval"]
        answer = await read_json(request, _Answer, self.max_body_bytes)
        entry = (await self.record(id)).entry
        state = StreamState(entry.chunks)
        # An answer given ahead would approve a call that nobody has seen.
        if all(asked.id != approval for asked in asked_approvals(state)):
            raise HTTPException(404, f"stream {id!r} has not asked for the approval {approval!r}")
        told = decision(answer.approved, answer.reason)
        is_open = any(each["id"] == approval for each in open_approvals(entry, state))
        if not (is_open and await self.service.tell(id, approval_key(approval).name, told)):
            raise HTTPException(409, "this approval has been answered already, or its stream has finished")
        return Response(status_code=204)

    async def _id(self, request: Request, action: Action) -> str:
        id = stored_id(request.path_params["id"])
        await self.guard.require(request, action, id)
        return id

    async def _entry(self, request: Request) -> Entry:
        return (await self.record(await self._id(request, "read"))).entry

    async def _trouble(self, request: Request, entry: Entry) -> str | None:
        trouble = await self.service.trouble() if needs_request(entry) else None
        if trouble is None or await self.guard.allows(request, "monitor"):
            return trouble
        return trouble.partition(": ")[0]  # an error's own words may name our hosts, account or balance

    async def _events(self, request: Request, id: str) -> Response:
        last_id = request.headers.get("last-event-id", "")
        return event_stream(self.service, await self.record(id), last_id, self.keep_alive)
