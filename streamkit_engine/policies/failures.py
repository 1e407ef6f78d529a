"""Recognise the errors of SDKs and HTTP libraries, by name and shape, without importing them.

This is an allow-list: whatever is not recognised counts as a programming error and is not retried.
"""

import errno
from collections.abc import Iterator

from ..errors import ConnectFailed, ConnectionLost, RateLimited, StreamError, StreamTimeout
from ..provider_errors import provider_error

_NEVER_CONNECTED = {
    "ConnectError",
    "ConnectTimeout",
    "ClientConnectorError",
    "ConnectionRefusedError",
    "gaierror",
}
_BROKEN = {
    *("ConnectionError", "TimeoutError", "SSLEOFError", "SSLZeroReturnError", "IncompleteRead"),  # stdlib
    *("IncompleteReadError", "BrokenResourceError", "EndOfStream", "TooSlowError"),  # asyncio, anyio, trio
    *("TransportError", "NetworkError", "RemoteProtocolError", "TimeoutException"),  # httpx, httpcore
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("ChunkedEncodingError", "Timeout", "ProtocolError", "ReadTimeoutError"),  # requests, urllib3
    "APIConnectionError",  # openai, anthropic
    "ConnectionClosedError",  # websockets
}
_MISTAKES = {"UnsupportedProtocol", "LocalProtocolError", "InvalidURL"}
_NETWORK_DOWN = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENETRESET}
_WRAPPERS = {"ModelAPIError", "URLError"}  # pydantic-ai, urllib


def classify(error: BaseException) -> StreamError | None:
    """The error in our terms, or None if it is not a failure of the network or the provider."""
    if isinstance(error, StreamError):
        return error
    if isinstance(error, BaseExceptionGroup):
        members = [classify(member) for member in error.exceptions]
        return members[0] if all(members) else None
    if refusal := _refusal(error):
        return refusal
    names = _class_names(error)
    if names & _WRAPPERS and (cause := error.__cause__ or error.__context__):
        return classify(cause)
    if not (names & (_BROKEN | _NEVER_CONNECTED) or getattr(error, "errno", None) in _NETWORK_DOWN):
        return None
    behind = set().union(*map(_class_names, _causes(error)))
    if behind & _MISTAKES:
        return None
    message = str(error) or type(error).__name__
    if "SSLCertVerificationError" in behind:
        return ConnectFailed(message, retryable=False)
    return ConnectFailed(message) if behind & _NEVER_CONNECTED else ConnectionLost(message)


def cause_of(error: BaseException) -> str:
    """A short, stable label to count retries by."""
    match classify(error):
        case None:
            return type(error).__name__
        case RateLimited():
            return "RateLimited"
        case StreamTimeout(code=code):
            return f"{code} timeout"
        case known:
            return f"HTTP {known.status}" if known.status else type(known).__name__


def _refusal(error: BaseException) -> StreamError | None:
    response = getattr(error, "response", None)
    # Read lazily: aiohttp has a `status`, and warns when its `code` is read.
    places = (error, "status_code"), (error, "status"), (error, "code"), (response, "status_code")
    candidates = (getattr(owner, name, None) for owner, name in places)
    status = next((code for code in candidates if isinstance(code, int) and 200 <= code < 600), None)
    body = getattr(error, "body", None) or getattr(error, "details", None)
    # An error inside a stream reaches the openai SDK's users with a body and no status.
    if status is None and not (body and "APIError" in _class_names(error)):
        return None
    headers = getattr(error, "headers", None) or getattr(response, "headers", None) or {}
    return provider_error(
        body or str(error), status, {name.lower(): value for name, value in headers.items()}
    )


def _class_names(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):  # a chain can loop
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
