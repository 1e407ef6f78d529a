"""The routes that the AI SDK's `useChat` calls.

Each turn of a chat is a stream, whose id is also that of the assistant's message. The store keeps the
chat's id as a label on its latest turn, since that is all that a resuming client sends.
"""

from collections.abc import AsyncGenerator

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ..errors import JournalError
from ..journal.codec import encode
from ..journal.store import Record
from ..workers.service import Job
from .access import Action
from .context import Routes
from .conversation import UIChatMessage, chat_messages
from .events import ending
from .ids import new_id, new_turn
from .ui_parts import Part, UIMessage
from .wire import PRIVATE, EventStream, json_response, read_json


class _Chat(msgspec.Struct):
    id: str
    messages: list[UIChatMessage]


class ChatRoutes(Routes):
    async def send(self, request: Request) -> Response:
        chat = await read_json(request, _Chat, self.max_body_bytes)
        allowed = await self.guard.require(request, "submit", new_id(chat.id))
        await self.guard.require(request, "read", chat.id)
        job, can_reset = Job(chat_messages(chat.messages), tool_data=allowed.tool_data), _can_reset(request)
        id, previous = new_turn(chat.id), await self.service.store.labelled(chat.id)
        await self.service.submit(id, job, max_pending=self.max_pending)
        await self.service.store.label(chat.id, id)
        # Stopping only disconnects, so the turn before may still be running, for nobody.
        if previous and await self.guard.allows(request, "abort", chat.id):
            await self.service.abort(previous)
        return self._stream(await self.record(id), can_reset)

    async def resume(self, request: Request) -> Response:
        """A finished turn is sent too: after a 204, a client would keep a cut or rewound text as final."""
        id = await self._latest_turn(request, "read")
        if id and (record := await self.service.store.get(id)):
            return self._stream(record, _can_reset(request))
        return Response(status_code=204, headers=PRIVATE)

    async def stop(self, request: Request) -> Response:
        id = await self._latest_turn(request, "abort")
        return json_response({"id": id, "aborted": id is not None and await self.service.abort(id)})

    async def _latest_turn(self, request: Request, action: Action) -> str | None:
        chat = new_id(request.path_params["id"])
        await self.guard.require(request, action, chat)
        return await self.service.store.labelled(chat)

    def _stream(self, record: Record, can_reset: bool) -> Response:
        pieces = self._pieces(record, UIMessage(can_reset=can_reset))
        return EventStream(pieces, self.keep_alive, {"x-vercel-ai-ui-message-stream": "v1"})

    async def _pieces(self, record: Record, message: UIMessage) -> AsyncGenerator[bytes, None]:
        """It always ends in `finish` or `error`: the client takes a body that just ends for success."""
        id, cursor = record.entry.id, record.cursor
        start: list[Part] = [{"type": "start", "messageId": id}, {"type": "start-step"}]
        yield _frame(start + message.add(record.entry.chunks))
        del record
        try:
            async for batch in self.service.follow(id, cursor):
                if parts := message.add([chunk for _, entry in batch for chunk in entry.chunks]):
                    yield _frame(parts)
                if message.spoiled:
                    break
            else:
                yield _frame(message.end(ending(await self.service.store.get(id))))
        except JournalError:
            yield _frame([{"type": "error", "errorText": "the store is out of reach; call resumeStream()"}])
        yield b"data: [DONE]\n\n"


def _can_reset(request: Request) -> bool:
    """Clients do not tell their version, and those without `reset-step` throw on it."""
    way = request.headers.get("x-streamkit-rewind", "error")
    if way not in ("reset-step", "error"):
        raise HTTPException(400, "x-streamkit-rewind is either reset-step or error")
    return way == "reset-step"


def _frame(parts: list[Part]) -> bytes:
    return b"".join([b"data: %b\n\n" % encode(part) for part in parts])
