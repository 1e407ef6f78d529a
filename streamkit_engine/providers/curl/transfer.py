"""One HTTP request as a libcurl handle: its options, its raw output, and its errors in our terms."""

import os
import re
import socket
from collections.abc import Callable, Mapping, Sequence
from errno import EMFILE, ENFILE
from urllib.parse import urlsplit

import anyio
import certifi
import msgspec
import pycurl

from ...errors import ConfigError, ConnectFailed, ConnectionLost, StreamError
from ...runtime.descriptors import raise_descriptor_limit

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


class Connection:
    """How to connect and read: the libcurl options that all requests to one endpoint have in common."""

    def __init__(self, *, timeout: float | None, http2: bool = False, batch_reads: bool = True) -> None:
        self.http2, self.batch_reads = http2, batch_reads
        ca_file, ca_folder = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
        self.options: dict[int, object] = {
            pycurl.PROTOCOLS: pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS,
            pycurl.NOSIGNAL: 1,
            pycurl.USERAGENT: "streamkit-engine",
            pycurl.ACCEPT_ENCODING: "gzip",
            pycurl.TCP_KEEPALIVE: 1,
            pycurl.CONNECTTIMEOUT_MS: max(int(min(timeout or 86400, 86400) * 1000), 1),
            pycurl.UPLOAD_BUFFERSIZE: 16384,
            pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_2TLS if http2 else pycurl.CURL_HTTP_VERSION_1_1,
            pycurl.PIPEWAIT: int(http2),
            pycurl.CAINFO: ca_file or certifi.where(),
            # With a folder set, libcurl loads the whole store again for every connection.
            pycurl.CAPATH: None if ca_file else ca_folder,
        }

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


class Transfer:
    """libcurl's callbacks only collect, so no exception of ours can unwind through it."""

    __slots__ = (
        "_on_connected",
        "_parts",
        "_touched",
        "connection",
        "error",
        "finished",
        "flowing",
        "handle",
        "head",
        "host",
        "on_body",
        "on_head",
        "started",
    )

    def __init__(
        self,
        request: Request,
        touched: list["Transfer"],
        on_connected: Callable[["Transfer"], None],
        on_head: Callable[["Transfer", int, dict[str, str]], None],
    ) -> None:
        self.host = urlsplit(request.url).netloc
        self.connection = request.connection
        self.started = False
        """libcurl has it."""
        self._on_connected = on_connected
        self.on_head = on_head
        self.on_body: Callable[[bytes], None] | None = None
        self.flowing = False
        """The first token has come, so the rest may be read in batches."""
        self.finished = anyio.Event()
        self.error: Exception | None = None
        self._touched = touched
        self.head: list[bytes] = []
        """The reply's header lines as they came, until `on_head` returns. A 1xx reply's may come first."""
        self._parts: list[bytes] = []
        self.handle = handle = pycurl.Curl()
        for option, value in request.connection.options.items():
            handle.setopt(option, value)
        handle.setopt(pycurl.URL, request.url.encode())
        handle.setopt(pycurl.HTTPHEADER, list(request.headers))
        handle.setopt(pycurl.PREREQFUNCTION, self._connected)
        handle.setopt(pycurl.HEADERFUNCTION, self.head.append)
        handle.setopt(pycurl.WRITEFUNCTION, self._write)
        if request.body is not None:
            handle.setopt(pycurl.POSTFIELDS, request.body)
        if request.method:
            handle.setopt(pycurl.CUSTOMREQUEST, request.method)
            handle.setopt(pycurl.NOBODY, request.method == "HEAD")
        # libcurl reads the other proxy variables itself, but this one only in lower case.
        if request.url.startswith("http:") and "http_proxy" not in os.environ:
            proxy = None if "REQUEST_METHOD" in os.environ else os.environ.get("HTTP_PROXY")
            if proxy:
                handle.setopt(pycurl.PROXY, proxy)

    def _connected(self, *addresses: object) -> int:
        self._on_connected(self)
        return pycurl.PREREQFUNC_OK

    def _write(self, data: bytes) -> None:
        if not self._parts:
            self._touched.append(self)
        self._parts.append(data)

    def deliver(self) -> None:
        data = b"".join(self._parts)
        self._parts.clear()
        try:
            (self.on_body or self._read_head())(data)
        except Exception as error:
            self.on_body = _discard
            self.finish(error)

    def _read_head(self) -> Callable[[bytes], None]:
        status, headers = 0, dict[str, str]()
        for line in self.head:
            if line.startswith(b"HTTP/"):  # again after a proxy's answer or a 100 Continue
                status, headers = int(line.split()[1]), {}
            else:
                name, _, value = line.decode("latin-1").partition(":")
                headers[name.lower()] = value.strip()
        self.on_body = _discard
        self.on_head(self, status, headers)
        self.head.clear()
        return self.on_body

    def finish(self, error: Exception | None) -> None:
        # A reply with no body. A proxy's answer to CONNECT has a head too, but is not the provider's.
        has_head = self.on_body is None and self.head and not self.head[-1].strip()
        if has_head and self.handle.getinfo(pycurl.RESPONSE_CODE) >= 200:
            self.deliver()
        if not self.finished.is_set():
            self.error = error
            self.finished.set()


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
