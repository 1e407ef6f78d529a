"""A request and its reply: statuses, redirects, and the way from the socket to an attempt."""

from collections.abc import Callable, Mapping
from urllib.parse import urljoin, urlsplit

from msgspec.structs import replace

from ..adapters import Decoder
from ..adapters.failures import provider_error
from ..errors import AuthFailed, ConfigError, ConnectionLost, ProviderError, StreamError, TooLarge, Truncated
from ..resume.attempt import LiveAttempt
from .credentials import Credentials
from .curl.transfer import Request, Transfer
from .curl.transport import Transport

_REDIRECTS = 5
_ERROR_BYTES = 2**16

_OnBody = Callable[[bytes], None]
_Head = dict[str, str]


def check_url(url: str, name: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable() or " " in url:  # not quoted: it may hold a password
        raise ConfigError(f"{name} must be an http:// or https:// URL, such as http://127.0.0.1:8080/v1")


async def stream(
    transport: Transport,
    request: Request,
    decoder: Decoder,
    attempt: LiveAttempt,
    credentials: Credentials,
    *,
    resumes: Callable[[], bool] = bool,
    on_batch: Callable[[], None] | None = None,
) -> None:
    """Run one attempt. While `resumes()`, a cut leaves the decoder open, to be re-attached.

    `on_batch` is called after each read's chunks have been pushed.
    """

    def receiver(transfer: Transfer) -> _OnBody:
        def steadily(data: bytes) -> None:
            attempt.push_decoded(decoder, decoder.feed(data))
            if on_batch:
                on_batch()

        def at_first(data: bytes) -> None:
            steadily(data)
            if attempt.started:
                transport.mark_flowing(transfer)
                transfer.on_body = steadily

        return at_first

    try:
        await _send(transport, request, credentials, receiver, attempt.on_headers)
        if resumes() and not decoder.complete:
            raise Truncated("the reply ended before the provider said it had finished")
        attempt.push(decoder.finish())
    except StreamError as error:
        if isinstance(error, ConnectionLost) and not resumes():
            attempt.salvage(decoder)
        attempt.fail(error)
    finally:
        if not attempt.ended and (decoder.complete or not resumes()):
            attempt.salvage(decoder)
        if isinstance(attempt.error, StreamError):
            credentials.redact(attempt.error)


async def fetch(transport: Transport, request: Request, limit: int, credentials: Credentials) -> bytes:
    """A whole reply."""
    body = bytearray()

    def collect(data: bytes) -> None:
        body.extend(data)
        if len(body) > limit:
            raise TooLarge(f"the reply is over the limit of {limit:,} bytes")

    try:
        await _send(transport, request, credentials, lambda transfer: collect, None)
    except StreamError as error:
        credentials.redact(error)
        raise
    return bytes(body)


async def _send(
    transport: Transport,
    request: Request,
    credentials: Credentials,
    receiver: Callable[[Transfer], _OnBody],
    on_headers: Callable[[Mapping[str, str]], None] | None,
) -> None:
    refusal: tuple[int, _Head] | None = None
    body = bytearray()

    def collect(data: bytes) -> None:
        body.extend(data)
        if len(body) > _ERROR_BYTES:
            raise ConnectionLost("enough of the error has been read")

    def on_head(transfer: Transfer, status: int, headers: _Head) -> None:
        nonlocal refusal
        if on_headers:
            on_headers(headers)
        refusal = None if 200 <= status < 300 else (status, headers)
        transfer.on_body = collect if refusal else receiver(transfer)

    lines = await credentials.fetch()
    redirects, is_renewed = 0, False
    while True:
        try:
            headers = [*lines, *request.headers] if request.headers else lines
            await transport.send(replace(request, headers=headers), on_head)
        except ConnectionLost:
            if refusal is None:
                raise
        if refusal is None:
            return
        try:
            request = _redirected(request, *refusal, bytes(body))
            redirects += 1
        except AuthFailed:
            renewed = None if is_renewed else await credentials.renew(lines)
            if renewed is None:
                raise
            lines, is_renewed = renewed, True
        if redirects > _REDIRECTS:
            raise ProviderError(f"more than {_REDIRECTS} redirects", retryable=False)
        refusal = None
        body.clear()


def _redirected(request: Request, status: int, headers: _Head, body: bytes) -> Request:
    """Only within one origin: libcurl would carry a key in `x-api-key`, and the prompt, anywhere."""
    if not (300 <= status < 400 and "location" in headers):
        raise provider_error(body, status, headers)
    try:
        target = urlsplit(url := urljoin(request.url, headers["location"]))
    except ValueError:
        raise ProviderError(
            "redirected to an address that is no URL", status=status, retryable=False
        ) from None
    if target[:2] == urlsplit(request.url)[:2] and (status in (307, 308) or request.body is None):
        return replace(request, url=url)
    where = f"{target.scheme}://{target.netloc.rpartition('@')[2]}{target.path}"
    message = f"redirected to {where!r}, which is not followed; if you trust it, use it as the base URL"
    raise ProviderError(message, status=status, retryable=False)
