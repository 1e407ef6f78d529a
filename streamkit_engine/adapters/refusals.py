"""A provider's error, and whose it is.

    the account       `AuthFailed`, `QuotaSpent`    every other request would fail too
    a passing limit   `RateLimited`                 all streams wait, and then go on
    the server        `ProviderError`, retryable
    the request       `ProviderError`, not retryable

The body counts before the status: an overload inside a stream has status 200, a spent quota has 429, and
OpenRouter sends 402 for all of the account, a passing limit and a single request.
"""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import msgspec

from ..errors import AuthFailed, ProviderError, QuotaSpent, RateLimited
from ..runtime.json import encodable, loads
from .values import quote

_MESSAGE_LENGTH = 4000

# What an error's codes say.
_QUOTA = re.compile(
    r"insufficient_quota|billing_hard_limit_reached|credit_balance_exhausted|billing_error"
    r"|spend_limit_(exceeded|reached)|usage_limit_|exceeded_current_quota"
)
_ZAI_QUOTA = re.compile(r"\b(1113|130[89]|131[013-9]|132[01])\b")
_AUTH = re.compile(
    r"authentication_error|invalid_api_key|unauthenticated|api_key_invalid"
    r"|unrecognizedclient|invalidsignature|expiredtoken"
)
_BUSY = re.compile(r"rate_limit|overload|resource_exhausted|too_many_requests|slow_down|throttling")
_PASSING = re.compile(r"modelstreamerror|mpagreementbeingcreated")  # Bedrock's 424 and 403
_PERMANENT = re.compile(
    r"invalid|validation|not_found|permission|accessdenied|context_length|too_large|too_long"
    r"|content_filter|policy|image|data_residency|failed_precondition"
)

# What only its message says.
_SAYS_SPENT = re.compile(
    r"credit balance is too low|^You have reached your specified .{,40}usage limits"  # Anthropic
    r"|used all available credits"  # xAI
    r"|Please enable billing on your project"  # Gemini
    r"|^Rate limit exceeded: free-models-per-day|can only afford 0\b"  # OpenRouter
)
_SAYS_BAD_KEY = "Incorrect API key provided"  # xAI, with a 400
_SAYS_TOO_DEAR = re.compile(r"or fewer max_tokens|^Prompt tokens limit exceeded")  # OpenRouter, with a 402
_SAYS_UNSUPPORTED = "input is not supported"  # llama.cpp, of images and audio, with a 500
_SAYS_TOO_LARGE = "Request too large"  # Groq with 413, and OpenAI with 429, under a rate limit's code


class _Report(msgspec.Struct, frozen=True):
    """What came of an error, read leniently."""

    status: int | None
    codes: str
    """All of its codes, types and reasons, in lower case."""
    message: str
    details: list[dict[str, Any]]
    metadata: dict[str, Any]
    headers: Mapping[str, str]


def provider_error(
    body: object, status: int | None = None, headers: Mapping[str, str] | None = None
) -> ProviderError:
    """Classify `body` (bytes, text or parsed JSON). Header names must be lower case."""
    headers = headers or {}
    body = bytes(body) if isinstance(body, bytearray) else body
    fields = _error_fields(body)
    details, metadata = _objects(fields.get("details")), next(iter(_objects(fields.get("metadata"))), {})
    named = [fields.get("code"), fields.get("type"), fields.get("status"), fields.get("status_code")]
    named += [detail.get(key) for detail in (*details, metadata) for key in ("error_code", "reason")]
    named.append(headers.get("x-amzn-errortype", "").partition(":")[0])
    codes = [code for code in named if isinstance(code, str) and code not in ("", "error")]
    if status is None or status == 200:
        status = next((int(code) for code in map(str, named) if re.fullmatch(r"[45]\d\d", code)), None)

    message, param = _message(fields, body), fields.get("param")
    kind, retryable = _owner(_Report(status, " ".join(codes).lower(), message, details, metadata, headers))
    if not kind.fatal:
        retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retryable)
    # OpenRouter's own message is only "Provider returned error". The upstream's account is not the user's,
    # so its error is quoted, and not classified.
    if raw := metadata.get("raw"):
        upstream = _error_fields(raw)
        message, param = f"{message}: {_message(upstream, raw)}", param or upstream.get("param")
    return kind(
        encodable(message),
        status=status,
        code=encodable(codes[0]) if codes else None,
        retryable=retryable,
        retry_after=_retry_after(headers, details),
        param=encodable(param) if isinstance(param, str) else None,
    )


def _owner(report: _Report) -> tuple[type[ProviderError], bool]:
    """The kind of error, and whether to retry."""
    status, codes = report.status, report.codes
    if "in_flight_budget_exhausted" in codes:
        return RateLimited, True
    if _is_spent(report):
        return QuotaSpent, False
    if _never_fits(report):
        return ProviderError, False
    if status == 402:
        return QuotaSpent, False
    if status == 401 or _AUTH.search(codes) or report.message.startswith(_SAYS_BAD_KEY):
        return AuthFailed, False
    overloaded = status == 503 and "overloaded" in report.message.lower()
    if status in (429, 498, 529) or overloaded or (_BUSY.search(codes) and status != 413):
        return RateLimited, True
    if _SAYS_UNSUPPORTED in report.message:
        return ProviderError, False
    if status is None:
        return ProviderError, not _PERMANENT.search(codes)
    return ProviderError, status in (408, 409) or status >= 500 or bool(_PASSING.search(codes))


def _is_spent(report: _Report) -> bool:
    violations = (each for detail in report.details for each in _objects(detail.get("violations")))
    return bool(
        _QUOTA.search(report.codes)
        or _SAYS_SPENT.search(report.message)
        or (report.status == 429 and _ZAI_QUOTA.search(report.codes))
        or (report.status == 403 and report.metadata.get("limit_source"))  # a budget at OpenRouter
        or any("PerDay" in str(each.get("quotaId")) for each in violations)  # Gemini
    )


def _never_fits(report: _Report) -> bool:
    """Whether this one request is more than a limit allows, however long it waits."""
    if report.status == 402:
        return "weight_exceeds_budget" in report.codes or bool(_SAYS_TOO_DEAR.search(report.message))
    # Mistral refuses it while none of the minute's tokens are used.
    left = report.headers.get("x-ratelimit-remaining-tokens-minute")
    untouched = left is not None and left == report.headers.get("x-ratelimit-limit-tokens-minute")
    out_of_requests = report.headers.get("x-ratelimit-remaining-req-minute") == "0"
    over_the_minute = untouched and not out_of_requests and "1300" in report.codes.split()
    return over_the_minute or report.message.startswith(_SAYS_TOO_LARGE)


def _error_fields(body: object) -> dict[str, Any]:
    if isinstance(body, bytes | str):
        try:
            body = loads(body)
        except (ValueError, RecursionError):
            return {}
    if isinstance(body, list) and body:  # Gemini wraps its error in an array
        body = body[0]
    while isinstance(body, dict) and isinstance(body.get("error"), dict):
        body = body["error"]
    return body if isinstance(body, dict) else {}


def _objects(value: object) -> list[dict[str, Any]]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)]


def _message(fields: dict[str, Any], body: object) -> str:
    for key in ("message", "Message", "error", "detail"):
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
        number = float((text or "").partition(",")[0])  # the values of a repeated header come joined
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None
