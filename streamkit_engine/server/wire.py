"""JSON bodies in, and JSON or server-sent events out."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

import anyio
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..journal.codec import encode
from ..runtime.tasks import task_group

Body = TypeVar("Body")

_DEEPEST = 100
PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
# Proxies that buffer or compress would hold events back.
_UNBUFFERED = {"Cache-Control": "no-store, no-transform", "X-Accel-Buffering": "no"}


async def read_json(request: Request, kind: type[Body], limit: int) -> Body:
    too_large = HTTPException(413, f"the body is over the limit of {limit:,} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            raise too_large
    try:
        content = msgspec.json.decode(body.decode("utf-8-sig"))
        _check_depth(content)
        return msgspec.convert(content, kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HTTPException(400, f"bad request body: {error}") from None


def _check_depth(content: Any) -> None:
    """What only just parses here would fail deeper in the stack, in a journal that all streams share."""
    level = [content]
    for _ in range(_DEEPEST):
        lists = [
            each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)
        ]
        if not (level := [member for each in lists for member in each]):
            return
    raise HTTPException(400, f"the body is nested more than {_DEEPEST} levels deep")


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(content), status, {**PRIVATE, **(headers or {})}, "application/json")


class EventStream(Response):
    """Sends each piece once the socket has room for it, so a slow reader only pauses its own `pieces`."""

    media_type = "text/event-stream"

    def __init__(
        self, pieces: AsyncGenerator[bytes, None], keep_alive: float, headers: Mapping[str, str] | None = None
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({**PRIVATE, **_UNBUFFERED, **(headers or {})})
        self._pieces = pieces
        self._keep_alive = keep_alive

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        quiet = True

        async def keep_alive() -> None:
            # A task of its own, since a timeout around every wait would cost more than encoding does.
            nonlocal quiet
            while True:
                quiet = True
                await anyio.sleep(self._keep_alive / 2)
                if quiet:
                    await send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})

        async def watch_for_leaving() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            helpers.cancel_scope.cancel()

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        if scope["method"] != "HEAD":
            async with task_group() as helpers, aclosing(self._pieces):
                helpers.start_soon(keep_alive)
                helpers.start_soon(watch_for_leaving)
                async for piece in self._pieces:
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                    quiet = False
                helpers.cancel_scope.cancel()
        await send({"type": "http.response.body", "body": b""})
