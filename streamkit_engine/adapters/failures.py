"""Any failure in our terms: a provider's refusal, an error inside a stream, or another library's exception.

Other libraries' exceptions are recognised by name and shape, without importing them. That is an allow-list:
whatever is not recognised counts as a programming error and is not retried.
"""

import errno
from collections.abc import Iterator
from typing import Any

from ..errors import ConnectFailed, ConnectionLost, RateLimited, StreamError, StreamTimeout
from .refusals import provider_error as provider_error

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
_WRAPPERS = {"ModelAPIError", "URLError"}  # pydantic-ai, urllib
# What an application raises to answer its own caller, in Starlette, Flask, aiohttp, Django REST and Sanic.
_OWN_ANSWERS = {"HTTPException", "APIException", "SanicException"}
_SIGNS_OF_A_REPLY = ("response", "raw_response", "request_info", "body", "url")


def classify(error: BaseException) -> StreamError | None:
    """The error in our terms, or None if it is not a failure of the network or the provider."""
    if isinstance(error, StreamError):
        return error
    try:
        return _classify_foreign(error)
    except Exception:  # reading a stranger's attributes runs its code, and must not hide the error itself
        return None


def _classify_foreign(error: BaseException) -> StreamError | None:
    if isinstance(error, BaseExceptionGroup):
        members = [classify(member) for member in error.exceptions]
        return members[0] if all(members) else None
    if refusal := _refusal(error):
        return refusal
    if _class_names(error) & _WRAPPERS and (cause := error.__cause__ or error.__context__):
        return classify(cause)
    return connection_failure(error)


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
    if _class_names(error) & _OWN_ANSWERS:
        return None
    response = getattr(error, "response", None)
    # Read lazily: aiohttp has a `status`, and warns when its `code` is read.
    places = (error, "status_code"), (error, "status"), (error, "code"), (response, "status_code")
    candidates = (getattr(owner, name, None) for owner, name in places)
    status = next((code for code in candidates if isinstance(code, int) and 200 <= code < 600), None)
    body = getattr(error, "body", None) or getattr(error, "details", None)
    # For `raise_for_status()`. The public `content` of httpx and requests raises or blocks if it is unread.
    body = body or getattr(response, "_content", None) or getattr(response, "body", None)
    # An error inside a stream reaches the openai SDK's users with a body and no status.
    if status is None and not (body and "APIError" in _class_names(error)):
        return None
    headers = getattr(error, "headers", None) or getattr(response, "headers", None) or {}
    refusal = provider_error(body or str(error), status, lower_case(headers))
    # A status alone may be anyone's, which is too little to stop a whole job on.
    from_a_reply = any(getattr(error, name, None) is not None for name in _SIGNS_OF_A_REPLY)
    return refusal if from_a_reply or not refusal.fatal else None


def lower_case(headers: Any) -> dict[str, str]:
    """Any library's headers as a dict with lower-case names."""
    # In websockets, `items()` raises if a header is repeated.
    pairs = headers.raw_items() if hasattr(headers, "raw_items") else headers.items()
    return {str(name).lower(): str(value) for name, value in pairs}


def connection_failure(error: BaseException) -> ConnectionLost | None:
    """The error in our terms, or None if it is not a failure of the network."""
    if isinstance(error, ConnectionLost):
        return error
    names = _class_names(error)
    if not (names & (_BROKEN | _NEVER_CONNECTED) or getattr(error, "errno", None) in _NETWORK_DOWN):
        return None
    behind = set().union(*map(_class_names, _causes(error)))
    if behind & _MISTAKES:
        return None
    message = str(error) or type(error).__name__
    if "SSLCertVerificationError" in behind:
        return ConnectFailed(message, retryable=False)
    return ConnectFailed(message) if behind & _NEVER_CONNECTED else ConnectionLost(message)


def _class_names(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):  # a chain can loop
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
