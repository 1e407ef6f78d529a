"""One HTTP request as a libcurl handle: its options, its raw output, and its errors in our terms."""

import os
import re
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from errno import EMFILE, ENFILE
from typing import Any

import certifi
import msgspec
import pycurl

from ...errors import ConfigError, ConnectFailed, ConnectionLost, StreamError, TooLarge
from ...runtime.descriptors import raise_descriptor_limit
from ...runtime.tasks import Signal

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_NEVER_CONNECTED = {
    pycurl.E_COULDNT_RESOLVE_PROXY,
    pycurl.E_COULDNT_RESOLVE_HOST,
    pycurl.E_COULDNT_CONNECT,
    pycurl.E_SSL_CONNECT_ERROR,
    pycurl.E_OPERATION_TIMEDOUT,  # the only limit that libcurl is given
}
_HOPELESS = {
    pycurl.E_UNSUPPORTED_PROTOCOL,
    pycurl.E_URL_MALFORMAT,
    pycurl.E_PEER_FAILED_VERIFICATION,
    pycurl.E_SSL_CACERT_BADFILE,
}
# Compression can make gigabytes of a few kilobytes, all within one read. libcurl unpacks 16 kB at a time.
_BIG_PART, _MOST_BIG_PARTS = 8192, 4096

OnHead = Callable[["Transfer", int, dict[str, str]], None]


class Connection:
    """How to connect and read: the libcurl options that all requests to one endpoint have in common."""

    def __init__(self, *, timeout: float | None, http2: bool | None = None, batch_reads: bool = True) -> None:
        self.http2, self.batch_reads = http2, batch_reads
        self.fresh = False
        """Never reuse a connection: if that proves dead, libcurl sends the request again by itself."""
        ca_file, ca_folder = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
        self.options: dict[int, object] = {
            pycurl.PROTOCOLS: pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS,
            pycurl.NOSIGNAL: 1,
            pycurl.USERAGENT: "streamkit-engine",
            pycurl.ACCEPT_ENCODING: "gzip",
            pycurl.TCP_KEEPALIVE: 1,
            pycurl.CONNECTTIMEOUT_MS: max(int(min(timeout or 86400, 86400) * 1000), 1),
            pycurl.CAINFO: ca_file or certifi.where(),
        }
        # Schannel, on Windows, has no such option. With a folder, libcurl loads the store for every
        # connection.
        if sys.platform != "win32":
            self.options[pycurl.CAPATH] = None if ca_file else ca_folder
        # libcurl reads the other proxy variables itself, but this one only in lower case.
        is_unread = "http_proxy" not in os.environ and "REQUEST_METHOD" not in os.environ
        self.http_proxy = os.environ.get("HTTP_PROXY") if is_unread else None

    def avoid_proxies(self) -> None:
        self.options[pycurl.NOPROXY] = "*"


class Request(msgspec.Struct, frozen=True):
    url: str
    body: bytes | None
    """None makes it a GET."""
    connection: Connection
    headers: Sequence[str] = ()
    """Whole lines."""
    method: str | None = None
    """Where it is not GET or POST."""

    def __repr__(self) -> str:
        return "<Request>"  # any part of it may hold a key or a prompt


def header_lines(headers: Mapping[str, str]) -> list[str]:
    """Later names win, whatever their case."""
    lines = {"content-type": "Content-Type: application/json", "expect": "Expect:"}
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name) or not (value.isascii() and value.isprintable()):
            raise ConfigError(f"the {name!r} header must be one line of ASCII text")
        lines[name.lower()] = f"{name}: {value}"
    return list(lines.values())


class Handle:
    """A libcurl handle, which serves one request after another: setting one up costs as much as using it.

    Its callbacks only collect, so no exception of ours can unwind through libcurl.
    """

    __slots__ = (
        "_big_parts",
        "_set",
        "_touched",
        "connection",
        "curl",
        "head",
        "on_connected",
        "parts",
        "transfer",
    )

    def __init__(
        self, connection: Connection, touched: list["Transfer"], on_connected: Callable[["Transfer"], None]
    ) -> None:
        self.connection, self._touched, self.on_connected = connection, touched, on_connected
        self.head: list[bytes] = []
        self.parts: list[bytes] = []
        self.transfer: Any = None
        self._big_parts = 0
        self._set: dict[int, object] = {}
        self.curl = curl = pycurl.Curl()
        for option, value in connection.options.items():
            curl.setopt(option, value)
        curl.setopt(pycurl.PREREQFUNCTION, self._connected)
        curl.setopt(pycurl.HEADERFUNCTION, self.head.append)
        curl.setopt(pycurl.WRITEFUNCTION, self._write)

    def set(self, option: int, value: object) -> None:
        if self._set.get(option) != value:
            self._set[option] = value
            self.curl.setopt(option, value)

    def load(self, transfer: "Transfer", request: Request) -> None:
        self.transfer = transfer
        self.set(pycurl.URL, request.url.encode())
        self.set(pycurl.HTTPHEADER, list(request.headers))
        if request.body is None:
            self.curl.setopt(pycurl.HTTPGET, 1)
        else:
            self.curl.setopt(pycurl.POSTFIELDS, request.body)
        # The buffer is kept while the reply streams, but a body that takes many rounds of it costs twice the
        # CPU.
        self.set(pycurl.UPLOAD_BUFFERSIZE, 2**14 if len(request.body or b"") < 2**15 else 2**17)
        if request.method:
            self.curl.setopt(pycurl.CUSTOMREQUEST, request.method)
            self.curl.setopt(pycurl.NOBODY, request.method == "HEAD")
        if self.connection.http_proxy:
            self.set(pycurl.PROXY, self.connection.http_proxy if request.url.startswith("http:") else None)

    def spy(self, on_sent: Callable[[bool], None] | None) -> None:
        """Tell `on_sent` whether the request went over HTTP/2. libcurl would say only after the reply."""

        def trace(kind: int, data: bytes) -> None:
            if on_sent and kind == pycurl.INFOTYPE_HEADER_OUT and not data.startswith(b"CONNECT "):
                on_sent(data.partition(b"\r\n")[0].endswith(b" HTTP/2"))

        self.curl.setopt(pycurl.DEBUGFUNCTION, trace)
        self.curl.setopt(pycurl.VERBOSE, on_sent is not None)

    def _connected(self, *addresses: object) -> int:
        self.on_connected(self.transfer)
        return pycurl.PREREQFUNC_OK

    def _write(self, data: bytes) -> int | None:
        if not self.parts:
            self._touched.append(self.transfer)
            self._big_parts = 0
        elif len(data) >= _BIG_PART:
            self._big_parts += 1
            if self._big_parts > _MOST_BIG_PARTS:
                self.parts[:] = [b""]
                self.transfer.give_up(TooLarge("the reply unpacks to thousands of times its size"))
                return 0  # which makes libcurl stop
        self.parts.append(data)
        return None


class Transfer:
    """One request, from when it waits for its turn until its reply has ended."""

    __slots__ = (
        "_parts",
        "ended",
        "error",
        "finished",
        "flowing",
        "handle",
        "head",
        "host",
        "lane",
        "on_body",
        "on_head",
        "request",
    )

    def __init__(self, request: Request, on_head: OnHead) -> None:
        self.request = request
        self.host = _origin(request.url)
        self.on_head = on_head
        self.on_body: Callable[[bytes], None] | None = None
        self.flowing = False
        """The first token has come, so the rest may be read in batches."""
        self.finished = False
        self.ended = Signal()
        self.error: Exception | None = None
        self.handle: Handle | None = None
        """Set while libcurl has it."""
        self.lane: Any = None
        self.head: list[bytes] = []
        """The reply's header lines as they came, until `on_head` returns. A 1xx reply's may come first."""

    def start_on(self, handle: Handle) -> None:
        self.handle, self.head, self._parts = handle, handle.head, handle.parts
        handle.load(self, self.request)

    def deliver(self) -> None:
        parts = self._parts
        data = parts.pop() if len(parts) == 1 else b"".join(parts)
        parts.clear()
        try:
            (self.on_body or self._read_head())(data)
        except Exception as error:
            self.give_up(error)

    def _read_head(self) -> Callable[[bytes], None]:
        status = 0
        headers: dict[str, str] = {}
        for line in b"".join(self.head).decode("latin-1").split("\n"):
            if line.startswith("HTTP/"):  # again after a proxy's answer or a 100 Continue
                status, headers = int(line.split()[1]), {}
            else:
                name, _, value = line.partition(":")
                headers[name.lower()] = value.strip()
        self.on_body = _discard
        self.on_head(self, status, headers)
        self.head.clear()
        return self.on_body

    def give_up(self, error: Exception) -> None:
        self.on_body = _discard
        self.finish(error)

    def finish(self, error: Exception | None) -> None:
        # A reply with no body. A proxy's answer to CONNECT has a head too, but is not the provider's.
        has_head = self.on_body is None and self.head and not self.head[-1].strip()
        if has_head and self.handle and self.handle.curl.getinfo(pycurl.RESPONSE_CODE) >= 200:
            self.deliver()
        if not self.finished:
            self.finished, self.error = True, error
            self.ended.notify()


def _origin(url: str) -> str:
    return url[: url.find("/", len("https://"))]


def _discard(data: bytes) -> None:
    pass


def curl_error(code: int, message: str) -> StreamError:
    if code in _HOPELESS:
        hint = "; SSL_CERT_FILE names the authorities to trust" if "certificate" in message else ""
        return ConnectFailed(message + hint, retryable=False)
    if code not in _NEVER_CONNECTED:
        return ConnectionLost(message)
    try:
        socket.socket().close()
    except OSError as error:
        if error.errno in (EMFILE, ENFILE):
            raise_descriptor_limit()
            return ConnectFailed("out of file descriptors: raise `ulimit -n`, or lower the concurrency")
    return ConnectFailed(message)
