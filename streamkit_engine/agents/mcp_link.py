"""The connection to one MCP server, across the server's deaths.

A link has one current session: a process, or a run of HTTP requests. Each session lives in a task of its
own, so that whatever ends it touches only the calls that it carries.

    starting -> ready -> retired -> closed

A session is retired when it cannot start, when its process ends, or when an HTTP call on it is lost. The
next call then starts another, which all calls share. A retired session closes once it carries no call.

What becomes of a call:

    it was certainly not delivered    it is tried once more on a new session, and then fails as not run
    the server answered               that result, or that error
    anything else                     its outcome is unknown; only a repeatable call is tried once more
"""

import base64
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from contextvars import ContextVar
from logging import WARNING
from typing import Any, Self, TextIO, cast

import anyio
from mcp import (
    Client,
    ConnectionClosedError,
    MCPError,
    SessionNotFoundError,
    StdioServerParameters,
    stdio_client,
    types,
)
from mcp.client.streamable_http import streamable_http_client
from mcp.shared._httpx_utils import create_mcp_http_client

from ..errors import ConfigError
from ..runtime.json import dumps
from ..runtime.log import log
from ..runtime.tasks import Signal, task_group
from .images import image_part
from .outcomes import OutcomeUnknown, ToolFailed

Streams = tuple[Any, Any]
Transport = Callable[[], AbstractAsyncContextManager[Streams]]

_LARGEST_EVENT = 64 * 2**20  # bytes; a result with its images is one event
_MOST_PAGES = 1000
_NEVER_CONNECTED = ("HTTP request failed: ConnectError", "HTTP request failed: ConnectTimeout")
# The library also gives these for a reply that it cannot read, and for a proxy's 502.
_INCONCLUSIVE = (
    *(types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT),
    *(types.INTERNAL_ERROR, types.INVALID_REQUEST, types.PARSE_ERROR),
)
_TURNED_AWAY = (400, 401, 403, 404, 413, 429)
# Of the present task's HTTP requests. The library's errors omit them, but it posts in the caller's context.
_statuses: ContextVar[list[int]] = ContextVar("statuses")


def over_stdio(
    command: list[str], env: dict[str, str], cwd: str | None
) -> AbstractAsyncContextManager[Streams]:
    """The library adds only PATH, HOME and the like to `env`."""
    parameters = StdioServerParameters(command=command[0], args=command[1:], env=env, cwd=cwd)
    return stdio_client(parameters, errlog=cast(TextIO, sys.__stderr__))  # a notebook's is no file


@asynccontextmanager
async def over_http(url: str, headers: dict[str, str]) -> AsyncIterator[Streams]:
    async with create_mcp_http_client(headers) as http:
        http.timeout = (30, None, 30, None)  # reading has no limit but the call's own
        http.event_hooks["response"].append(_note_status)
        async with streamable_http_client(
            url, http_client=http, max_sse_event_size=_LARGEST_EVENT, keep_open_on_network_error=True
        ) as streams:
            yield streams


async def _note_status(response: Any) -> None:
    if response.request.method == "POST" and not response.is_redirect:
        _statuses.get([]).append(response.status_code)


class _Session:
    def __init__(self) -> None:
        self.client: Client | None = None
        self.listed: list[types.Tool] = []
        self.failure = "it has stopped"
        self.started = anyio.Event()
        """It is ready, or never will be."""
        self.retired = False
        self.calls = 0
        self.changed = Signal()

    def retire(self) -> None:
        self.retired = True
        self.changed.notify()

    async def live(self, transport: Transport, start_timeout: float) -> None:
        statuses: list[int] = []
        _statuses.set(statuses)
        try:
            with anyio.move_on_after(start_timeout) as starting:
                async with self._watched(transport) as streams, _client(streams) as client:
                    self.listed = await _list_tools(client)
                    starting.deadline, self.client = float("inf"), client
                    self.started.set()
                    while self.calls or not self.retired:
                        await self.changed.wait()
            if starting.cancelled_caught:
                self.failure = f"it did not list its tools within {start_timeout:g} s"
        except Exception as error:
            status = f"HTTP {statuses[-1]}: " if statuses and statuses[-1] >= 400 else ""
            self.failure = status + _describe(error)
        finally:
            self.client, self.retired = None, True
            self.started.set()

    @asynccontextmanager
    async def _watched(self, transport: Transport) -> AsyncIterator[Streams]:
        """The library tells of a process's end only by failing the next call, as if that had been sent."""

        async def pass_on() -> None:
            with send, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in read:
                    await send.send(message)
            self.retire()

        send, receive = anyio.create_memory_object_stream[Any]()
        with send, receive:
            async with transport() as (read, write), task_group() as group:
                group.start_soon(pass_on)
                yield receive, write
                group.cancel_scope.cancel()


def _client(streams: Streams) -> Client:
    # A tool that has run has run, even if its result breaks the schema that it promised.
    return Client(nullcontext(streams), cache=None, validate_tool_results=False)


async def _list_tools(client: Client) -> list[types.Tool]:
    tools, cursor = [], None
    for _ in range(_MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        cursor = page.next_cursor
        if not cursor:
            return tools
    raise ConfigError(f"its list of tools does not end within {_MOST_PAGES} pages")


class _NotDelivered(ToolFailed):
    def __init__(self, why: str) -> None:
        super().__init__(f"Its MCP server did not take the call, so the tool was not run: {why}")


class Link(anyio.AsyncContextManagerMixin):
    listed: list[types.Tool]
    """As the first session had them."""

    def __init__(self, name: str, transport: Transport, start_timeout: float) -> None:
        self._name, self._transport, self._start_timeout = name, transport, start_timeout
        self._session: _Session | None = None

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        async with task_group() as self._tasks:
            try:
                session = self._start()
                await session.started.wait()
                if session.client is None:
                    raise ConfigError(f"cannot use {self._name}: {session.failure}")
                self.listed = session.listed
                yield self
            finally:
                self._session = None
                self._tasks.cancel_scope.cancel()  # the library's own clean-up is shielded, and bounded

    def _start(self) -> _Session:
        self._session = _Session()
        self._tasks.start_soon(self._session.live, self._transport, self._start_timeout)
        return self._session

    async def call(
        self,
        name: str,
        arguments: dict[str, Any],
        progress: Callable[[str], None] | None,
        *,
        repeatable: bool,
    ) -> Any:
        """The tool's result. Raises `ToolFailed` or `OutcomeUnknown`."""
        try:
            return await self._try(name, arguments, progress)
        except _NotDelivered:
            return await self._try(name, arguments, progress)
        except OutcomeUnknown:
            if not repeatable:
                raise
            with suppress(_NotDelivered):  # then it is still unknown what the first try did
                return await self._try(name, arguments, progress)
            raise

    async def _try(self, name: str, arguments: dict[str, Any], progress: Callable[[str], None] | None) -> Any:
        async def report(progress_so_far: float, total: float | None, message: str | None) -> None:
            if progress:
                progress(message or f"{progress_so_far:g}" + (f" of {total:g}" if total else ""))

        session = await self._ready_session()
        assert session.client
        session.calls += 1
        statuses: list[int] = []
        noting = _statuses.set(statuses)
        try:
            result = await session.client.call_tool(name, arguments, progress_callback=cast(Any, report))
        except Exception as error:
            raise self._judge(error, statuses, session) from None
        finally:
            _statuses.reset(noting)
            session.calls -= 1
            session.changed.notify()
        return _value_of(result)

    async def _ready_session(self) -> _Session:
        if (session := self._session) is None:
            raise _NotDelivered("its `async with` block has ended")
        if session.retired:
            log(WARNING, "mcp.restart", server=self._name)
            session = self._start()
        await session.started.wait()
        if session.retired:
            raise _NotDelivered(session.failure)
        return session

    def _judge(self, error: Exception, statuses: list[int], session: _Session) -> Exception:
        is_lost = isinstance(error, ConnectionClosedError)
        if isinstance(error, SessionNotFoundError) or (is_lost and str(error) in _NEVER_CONNECTED):
            session.retire()
            return _NotDelivered(str(error))
        if isinstance(error, MCPError) and error.code not in _INCONCLUSIVE:
            return ToolFailed(error.message)
        # An HTTP server that has restarted may not say that it lost our session.
        if is_lost or statuses:
            session.retire()
        if len(statuses) == 1 and statuses[0] in _TURNED_AWAY:
            return _NotDelivered(f"HTTP {statuses[0]}")
        return OutcomeUnknown(f"its MCP server gave no result ({_describe(error)})")


def _describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, MCPError | ConfigError):
        return str(error)
    # The words of any other may quote a header or an address.
    return (error.strerror if isinstance(error, OSError) else None) or type(error).__name__


def _value_of(result: types.CallToolResult) -> Any:
    """Text or, with images, content parts. The structured form is used only if it is alone."""
    parts = [_part(block) for block in result.content]
    text = "\n".join(part for part in parts if isinstance(part, str))
    if result.is_error:
        raise ToolFailed(text or f"The tool failed: {dumps(result.structured_content)}")
    if all(isinstance(part, str) for part in parts):
        return text if parts else result.structured_content
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def _part(block: Any) -> str | dict[str, Any]:
    content = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(content, types.TextContent | types.TextResourceContents):
        return content.text
    if isinstance(content, types.ResourceLink):
        return dumps(content.model_dump(mode="json", by_alias=True, exclude_none=True))
    data = content.blob if isinstance(content, types.BlobResourceContents) else content.data
    if str(content.mime_type).startswith(("text/", "application/json")):
        with suppress(ValueError):
            return base64.b64decode(data).decode()
    unshown = f"[Content of the type {content.mime_type}, which you cannot be shown.]"
    return image_part(content.mime_type, data) or unshown
