"""Recognise a broken connection in any library's exception, by name, without importing the library."""

import errno
from collections.abc import Iterator

from ..errors import ConnectFailed, ConnectionLost

_NEVER_CONNECTED = {
    "ConnectError",
    "ConnectTimeout",
    "ClientConnectorError",
    "ConnectionRefusedError",
    "gaierror",
}
_BROKEN = {
    *("ConnectionError", "TimeoutError", "SSLError", "IncompleteRead"),  # stdlib
    *("IncompleteReadError", "BrokenResourceError", "EndOfStream", "TooSlowError"),  # asyncio, anyio, trio
    *("TransportError", "NetworkError", "RemoteProtocolError", "TimeoutException"),  # httpx, httpcore
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("ChunkedEncodingError", "Timeout", "ProtocolError", "ReadTimeoutError"),  # requests, urllib3
    "APIConnectionError",  # openai, anthropic
    "ConnectionClosedError",  # websockets
}
_MISTAKES = {"UnsupportedProtocol", "LocalProtocolError", "InvalidURL"}
_NETWORK_DOWN = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENETRESET}


def connection_failure(error: BaseException) -> ConnectionLost | None:
    """The error in our terms, or None if it is not a failure of the network."""
    if isinstance(error, ConnectionLost):
        return error
    names = class_names(error)
    if not (names & (_BROKEN | _NEVER_CONNECTED) or getattr(error, "errno", None) in _NETWORK_DOWN):
        return None
    behind = set().union(*map(class_names, _causes(error)))
    if behind & _MISTAKES:
        return None
    message = str(error) or type(error).__name__
    if "SSLCertVerificationError" in behind:
        return ConnectFailed(message, retryable=False)
    return ConnectFailed(message) if behind & _NEVER_CONNECTED else ConnectionLost(message)


def class_names(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):  # a chain can loop
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
