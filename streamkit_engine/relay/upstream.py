"""One request to a provider, as the caller wrote it, and its reply's way back at the caller's pace."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

from msgspec.structs import replace

from ..errors import ConnectionLost, StreamError
from ..providers.credentials import Credentials
from ..providers.curl.transfer import Connection, Request, Transfer
from ..providers.curl.transport import Transport
from .call import Caller, Headers, Target, end_to_end

_REDIRECTS = 5
_LONGEST_REFUSAL = 2**20

Receiver = Callable[[Transfer, int, Headers], Callable[[bytes], None]]
"""Told the head of a reply that is no refusal, it gives the function that takes the body."""


class Refusal(NamedTuple):
    """A reply whose status is not 2xx."""

    status: int
    headers: Headers
    body: bytes


def request_for(target: Target, method: str, body: bytes | None, connection: Connection) -> Request:
    names = {name for name, _ in target.headers}
    # To libcurl, a name with no value means not to add that header, and a semicolon an empty one.
    lines: list[Any] = [f"{name}:" for name in ("accept", "content-type", "expect") if name not in names]
    for name, value in target.headers:
        line = f"{name}: {value}" if value else f"{name};"
        lines.append(line if line.isascii() else line.encode("latin-1"))
    if not body and method in ("GET", "HEAD", "DELETE", "OPTIONS"):
        body = None
    is_usual = method == ("GET" if body is None else "POST")
    return Request(target.url, body, connection, lines, None if is_usual else method)


async def send(
    transport: Transport,
    request: Request,
    receiver: Receiver,
    on_headers: Callable[[Mapping[str, str]], None] | None = None,
) -> Refusal | None:
    """Return when the reply has ended. Redirects are followed only within one origin, as keys go along."""
    head: tuple[int, Headers] | None = None
    body = bytearray()

    def collect(data: bytes) -> None:
        body.extend(data)
        if len(body) > _LONGEST_REFUSAL:
            raise ConnectionLost("enough of the refusal has been read")

    def on_head(transfer: Transfer, status: int, headers: dict[str, str]) -> None:
        nonlocal head
        if on_headers:
            on_headers(headers)
        for_caller = _for_caller(transfer.head)
        head = None if 200 <= status < 300 else (status, for_caller)
        transfer.on_body = collect if head else receiver(transfer, status, for_caller)

    for redirects in range(_REDIRECTS + 1):
        try:
            await transport.send(request, on_head)
        except ConnectionLost:
            if head is None:
                raise
        url = head and _redirected(request, *head)
        if not url or redirects == _REDIRECTS:
            break
        request, head = replace(request, url=url), None
        body.clear()
    return Refusal(*head, bytes(body)) if head else None


def _redirected(request: Request, status: int, headers: Headers) -> str | None:
    location = dict(headers).get("location")
    if not (location and (status in (307, 308) or (status in (301, 302, 303) and request.body is None))):
        return None
    try:
        url = urljoin(request.url, location)
        return url if urlsplit(url)[:2] == urlsplit(request.url)[:2] else None
    except ValueError:
        return None


def _for_caller(lines: list[bytes]) -> Headers:
    headers: Headers = []
    for line in lines:
        name, colon, value = line.decode("latin-1").partition(":")
        if name.startswith("HTTP/"):  # again after a proxy's answer or a 100 Continue
            headers = []
        elif colon and name.isprintable() and " " not in name:
            headers.append((name.lower(), value.strip().replace("\r", " ")))
    # libcurl has unpacked the body. The provider's leave for web pages to read it is not ours to give.
    return [
        each
        for each in end_to_end(headers)
        if not each[0].startswith(("content-encoding", "access-control-"))
    ]


def wait_for(caller: Caller, transport: Transport, transfer: Transfer, go_on: Callable[[], None]) -> None:
    """Read no more until the caller has caught up. The provider then waits too, so memory stays bounded."""

    def resume() -> None:
        caller.on_ready = None
        transport.pause(transfer, False)
        go_on()

    caller.on_ready = resume
    transport.pause(transfer)


def redacted(data: bytes, targets: Sequence[Target]) -> bytes:
    """Providers quote a wrong key, and the caller must not learn one that the proxy holds."""
    for target in targets:
        if target.secret:
            quotation = StreamError(data.decode("latin-1"))
            Credentials(target.url, {}, {}, key=target.secret).redact(quotation)
            data = quotation.message.encode("latin-1")
    return data
