"""Any failure in our terms: a provider's refusal, an error inside a stream, or another library's exception.

The body counts as much as the status: an overload inside a stream has status 200, and a spent quota has
status 429 but will never clear.

Other libraries' exceptions are recognised by name and shape, without importing them. That is an allow-list:
whatever is not recognised counts as a programming error and is not retried.
"""

import errno
import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import msgspec

from ..errors import (
    AuthFailed,
    ConnectFailed,
    ConnectionLost,
    ProviderError,
    QuotaSpent,
    RateLimited,
    StreamError,
    StreamTimeout,
)

_QUOTE_LENGTH = 300
_MESSAGE_LENGTH = 4000

_QUOTA = re.compile(
    r"insufficient_quota|billing_hard_limit_reached|credit_balance_exhausted|billing_error"
    r"|spend_limit_(exceeded|reached)|usage_limit_"
)
_AUTH = re.compile(r"authentication_error|invalid_api_key|unauthenticated|api_key_invalid")
_BUSY = re.compile(r"rate_limit|overload|resource_exhausted|too_many_requests|slow_down")
_PERMANENT = re.compile(
    r"invalid|not_found|permission|context_length|content_filter|content_policy|too_large|failed_precondition"
)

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


def classify(error: BaseException) -> StreamError | None:
    """The error in our terms, or None if it is not a failure of the network or the provider."""
    if isinstance(error, StreamError):
        return error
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


def quote(body: bytes | str) -> str:
    """The start of a body, for an error message."""
    start = body[:_QUOTE_LENGTH]
    text = start if isinstance(start, str) else start.decode(errors="replace")
    return repr(text + ("…" if len(body) > _QUOTE_LENGTH else ""))


def provider_error(
    body: object, status: int | None = None, headers: Mapping[str, str] | None = None
) -> ProviderError:
    """Classify `body` (bytes, text or parsed JSON). Header names must be lower case."""
    headers = headers or {}
    fields = _error_fields(body)
    details = _details(fields)
    named = [fields.get("code"), fields.get("type"), fields.get("status"), fields.get("status_code")]
    named += [detail.get(key) for detail in details for key in ("error_code", "reason")]
    codes = [code for code in named if isinstance(code, str) and code != "error"]
    if status is None or status == 200:
        status = next((int(code) for code in map(str, named) if re.fullmatch(r"[45]\d\d", code)), None)

    message = _message(fields, body)
    kind = _kind(status, " ".join(codes).lower(), message)
    if kind is not ProviderError:
        retryable = kind.retryable
    elif status is None:
        retryable = not _PERMANENT.search(" ".join(codes).lower())
    else:
        retryable = status in (408, 409) or status >= 500
    if not kind.fatal:
        retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retryable)
    return kind(
        message,
        status=status,
        code=codes[0] if codes else None,
        retryable=retryable,
        retry_after=_retry_after(headers, details),
    )


def _kind(status: int | None, codes: str, message: str) -> type[ProviderError]:
    # Anthropic reports an empty balance as a plain 400.
    if status == 402 or _QUOTA.search(codes) or "credit balance is too low" in message:
        return QuotaSpent
    if status == 401 or _AUTH.search(codes):
        return AuthFailed
    # A request that will never fit gets a rate limit's code: from Groq with 413, from OpenAI with 429.
    if message.startswith("Request too large"):
        return ProviderError
    if status in (429, 529) or (_BUSY.search(codes) and status != 413):
        return RateLimited
    return ProviderError


def _error_fields(body: object) -> dict[str, Any]:
    if isinstance(body, bytes | str):
        try:
            body = msgspec.json.decode(body)
        except (ValueError, RecursionError):
            return {}
    if isinstance(body, list) and body:  # Gemini wraps its error in an array
        body = body[0]
    while isinstance(body, dict) and isinstance(body.get("error"), dict):
        body = body["error"]
    return body if isinstance(body, dict) else {}


def _details(fields: dict[str, Any]) -> list[dict[str, Any]]:
    details = fields.get("details")
    listed = details if isinstance(details, list) else [details]
    return [detail for detail in listed if isinstance(detail, dict)]


def _message(fields: dict[str, Any], body: object) -> str:
    for key in ("message", "error", "detail"):
        if isinstance(message := fields.get(key), str) and message:
            return message[:_MESSAGE_LENGTH]
    if not body:
        return "the provider gave no message"
    if isinstance(body, str) and not fields:
        return body[:_MESSAGE_LENGTH]
    return quote(body if isinstance(body, bytes | str) else repr(body))


def _retry_after(headers: Mapping[str, str], details: list[dict[str, Any]]) -> float | None:
    if (milliseconds := _number(headers.get("retry-after-ms"))) is not None:
        return milliseconds / 1000
    if value := headers.get("retry-after"):
        if (seconds := _number(value)) is not None:
            return seconds
        if date := parsedate_tz(value):
            with suppress(ValueError, OverflowError):
                return max(0.0, mktime_tz(date) - time.time())
    for detail in details:
        if (seconds := _number(str(detail.get("retryDelay")).removesuffix("s"))) is not None:
            return seconds + 1  # Gemini rounds down
    return None


def _number(text: str | None) -> float | None:
    try:
        number = float(text or "")
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None


def _refusal(error: BaseException) -> StreamError | None:
    response = getattr(error, "response", None)
    # Read lazily: aiohttp has a `status`, and warns when its `code` is read.
    places = (error, "status_code"), (error, "status"), (error, "code"), (response, "status_code")
    candidates = (getattr(owner, name, None) for owner, name in places)
    status = next((code for code in candidates if isinstance(code, int) and 200 <= code < 600), None)
    body = getattr(error, "body", None) or getattr(error, "details", None)
    # For `raise_for_status()`. The public `content` of httpx and requests raises or blocks if it is unread.
    body = body or getattr(response, "_content", None)
    # An error inside a stream reaches the openai SDK's users with a body and no status.
    if status is None and not (body and "APIError" in _class_names(error)):
        return None
    headers = getattr(error, "headers", None) or getattr(response, "headers", None) or {}
    return provider_error(
        body or str(error), status, {name.lower(): value for name, value in headers.items()}
    )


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
