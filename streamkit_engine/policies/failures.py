"""Recognise the errors of SDKs and HTTP libraries, by name and shape, without importing them.

This is an allow-list: whatever is not recognised counts as a programming error and is not retried.
"""

from ..adapters.connections import class_names, connection_failure
from ..errors import RateLimited, StreamError, StreamTimeout
from ..provider_errors import provider_error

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
    if class_names(error) & _WRAPPERS and (cause := error.__cause__ or error.__context__):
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
    response = getattr(error, "response", None)
    # Read lazily: aiohttp has a `status`, and warns when its `code` is read.
    places = (error, "status_code"), (error, "status"), (error, "code"), (response, "status_code")
    candidates = (getattr(owner, name, None) for owner, name in places)
    status = next((code for code in candidates if isinstance(code, int) and 200 <= code < 600), None)
    body = getattr(error, "body", None) or getattr(error, "details", None)
    # For `raise_for_status()`. The public `content` of httpx and requests raises or blocks if it is unread.
    body = body or getattr(response, "_content", None)
    # An error inside a stream reaches the openai SDK's users with a body and no status.
    if status is None and not (body and "APIError" in class_names(error)):
        return None
    headers = getattr(error, "headers", None) or getattr(response, "headers", None) or {}
    return provider_error(
        body or str(error), status, {name.lower(): value for name, value in headers.items()}
    )
