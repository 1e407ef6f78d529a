"""Read the pieces of any source: an iterable, an SDK's stream or manager, or an HTTP response."""

import threading
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable
from contextlib import AsyncExitStack, ExitStack
from inspect import isawaitable
from typing import Any

import anyio
import anyio.to_thread

from ..errors import ProviderError, SourceError
from .closing import close_source
from .failures import lower_case, provider_error

_ERROR_BODY_BYTES = 2**16
_READ_BYTES = 2**16
_END = object()
BYTES = (bytes, bytearray, memoryview)


def as_bytes(piece: str | bytes | bytearray | memoryview) -> bytes:
    return piece.encode("utf-8", "surrogatepass") if isinstance(piece, str) else bytes(piece)


async def open_pieces(source: Any, stack: AsyncExitStack) -> AsyncIterable[Any]:
    """The source's pieces. All that is opened on the way is closed with `stack`."""
    if isawaitable(source):
        source = await source
    if _async_pieces(source) is None and hasattr(source, "__aenter__"):
        source = await stack.enter_async_context(source)
    if isinstance(source, (str, dict, *BYTES)) or hasattr(source, "model_dump"):
        source = [source]
    pieces: AsyncIterable[Any]
    if isinstance(source, list | tuple):
        pieces = _each(source)
    elif (read := _async_pieces(source)) is not None:
        stack.push_async_callback(close_source, source)
        pieces = aiter(read())
    else:
        pieces = _in_thread(_blocking_pieces(source))
    if pieces is not source:
        stack.push_async_callback(close_source, pieces)
    if _async_pieces(source) is not None and _refused(source):
        body = bytearray()
        async for piece in pieces:
            body += piece
            if len(body) > _ERROR_BODY_BYTES:
                break
        raise _refusal(source, body)
    return pieces


def _async_pieces(source: Any) -> Callable[[], AsyncIterable[Any]] | None:
    read: Callable[[], AsyncIterable[Any]] | None = None
    if hasattr(source, "__aiter__"):
        read = source.__aiter__
    elif hasattr(source, "aiter_bytes"):  # httpx has one class for both kinds of response
        read = source.aiter_bytes if hasattr(getattr(source, "stream", ()), "__aiter__") else None
    elif hasattr(source, "http_response") and hasattr(source.http_response.stream, "__aiter__"):
        read = source.http_response.aiter_bytes  # an SDK's raw response
    elif hasattr(source, "release"):  # aiohttp
        read = getattr(getattr(source, "content", None), "iter_any", None)
    return read


def _status(source: Any) -> int | None:
    status = getattr(source, "status_code", None) or getattr(source, "status", None)
    return status if isinstance(status, int) and hasattr(source, "headers") else None


def _refused(source: Any) -> bool:
    return not 200 <= (_status(source) or 200) < 300


def _refusal(response: Any, body: bytearray) -> ProviderError:
    return provider_error(bytes(body), _status(response), lower_case(response.headers))


async def _each(pieces: Iterable[Any]) -> AsyncGenerator[Any, None]:
    for piece in pieces:
        yield piece


def _blocking_pieces(source: Any) -> Generator[Any, None, None]:
    with ExitStack() as stack:
        if hasattr(source, "close"):
            stack.callback(source.close)
        yield None  # from here on, closing this generator closes the source
        if hasattr(source, "__enter__") and not hasattr(source, "close"):
            source = stack.enter_context(source)
        pieces = _iterate(source)
        if _refused(source):
            body = bytearray()
            while len(body) <= _ERROR_BODY_BYTES and (piece := next(pieces, None)) is not None:
                body += piece
            raise _refusal(source, body)
        yield from pieces


def _iterate(source: Any) -> Any:
    if hasattr(source, "iter_bytes"):
        return iter(source.iter_bytes())
    if hasattr(source, "iter_content"):
        # requests holds back a body that is not chunked until all of it has come.
        if source.raw is not None and not source.raw.closed and hasattr(source.raw, "read1"):
            return iter(lambda: source.raw.read1(_READ_BYTES, decode_content=True), b"")
        return iter(source.iter_content(_READ_BYTES))
    if not isinstance(source, Iterable):
        raise SourceError(
            f"cannot read a stream from {type(source).__name__}: "
            "pass an iterable, an SDK's stream or an HTTP response"
        )
    return iter(source)


async def _in_thread(pieces: Generator[Any, None, None]) -> AsyncGenerator[Any, None]:
    reading = threading.Lock()
    stopped = False

    def close_unless_reading() -> None:
        if reading.acquire(blocking=False):
            try:
                pieces.close()
            finally:
                reading.release()

    def pull() -> Any:
        with reading:
            piece = _END if stopped else next(pieces, _END)
        if stopped:  # a blocked read cannot be interrupted, so its own thread cleans up
            close_unless_reading()
        return piece

    next(pieces)
    limiter = anyio.CapacityLimiter(1)  # the shared one would cap blocking streams at 40
    try:
        while (
            piece := await anyio.to_thread.run_sync(pull, abandon_on_cancel=True, limiter=limiter)
        ) is not _END:
            yield piece
    finally:
        stopped = True
        close_unless_reading()
