"""Non-blocking sockets on an asyncio loop, with TLS done on the socket itself.

The loop's own TLS passes every write through memory buffers and two transports, and keeps a large
buffer for each connection. Here a token is one `send`.
"""

import asyncio
import socket
import ssl
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

_ACCEPTS_AT_ONCE = 16  # a crowd of handshakes must not hold up the running streams
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_NO_LINGER = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)


class Receiver(Protocol):
    def data_received(self, data: bytes) -> None: ...
    def resume_writing(self) -> None: ...
    def connection_lost(self) -> None: ...


class Transport:
    """A connected socket. What the kernel will not take yet waits in `unsent`."""

    __slots__ = ("_loop", "_on_closed", "_send", "_socket", "closing", "receiver", "unsent")

    receiver: Receiver

    def __init__(self, sock: socket.socket, on_closed: Callable[["Transport"], None]) -> None:
        self.closing = False
        self.unsent = bytearray()
        self._socket = sock
        self._send = sock.send
        self._on_closed = on_closed
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(sock.fileno(), self._read)

    @property
    def protocol(self) -> str | None:
        """What the TLS handshake agreed on, by ALPN."""
        return self._socket.selected_alpn_protocol() if isinstance(self._socket, ssl.SSLSocket) else None

    def _read(self) -> None:
        try:
            # The first reads also do the handshake. This size takes a TLS record whole.
            data = self._socket.recv(65536)
        except _NOT_NOW:
            return
        except OSError:
            data = b""
        if data:
            self.receiver.data_received(data)
        else:
            self.abort()

    def write(self, data: bytes) -> None:
        if self.closing:
            return
        if self.unsent:
            self.unsent += data
            return
        try:
            sent = self._send(data)
        except _NOT_NOW:
            sent = 0
        except OSError:
            self.abort()
            return
        if sent < len(data):
            self.unsent += data[sent:]
            self._loop.add_writer(self._socket.fileno(), self._flush)

    def _flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: self._send(self.unsent)]
        except _NOT_NOW:
            return
        except OSError:
            self.abort()
            return
        self._loop.remove_writer(self._socket.fileno())
        if self.closing:
            self.close()
        else:
            self.receiver.resume_writing()

    def close(self) -> None:
        """Close once everything written has been sent."""
        self.closing = True
        if not self.unsent:
            if isinstance(self._socket, ssl.SSLSocket):
                with suppress(OSError, ValueError):
                    self._socket.unwrap()  # sends close_notify; the reply is not awaited
            self.abort()

    def reset(self) -> None:
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
        self.abort()

    def abort(self) -> None:
        if (descriptor := self._socket.fileno()) < 0:
            return
        self.closing = True
        self.unsent.clear()
        self._loop.remove_reader(descriptor)
        self._loop.remove_writer(descriptor)
        self._socket.close()
        self._on_closed(self)
        self._loop.call_soon(self.receiver.connection_lost)


class Listener:
    """Accepts connections until it is closed, and then drops them all."""

    def __init__(
        self, sock: socket.socket, tls: ssl.SSLContext | None, receiver: Callable[[Transport], Receiver]
    ) -> None:
        self._socket = sock
        self._tls = tls
        self._receiver = receiver
        self._transports: set[Transport] = set()
        self._loop = asyncio.get_running_loop()
        self._retry: asyncio.TimerHandle | None = None
        sock.setblocking(False)
        self._listen()

    def _listen(self) -> None:
        self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                sock, _ = self._socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # out of descriptors: the connection waits in the backlog
                self._loop.remove_reader(self._socket.fileno())
                self._retry = self._loop.call_later(0.05, self._listen)
                return
            try:
                sock.setblocking(False)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self._tls:
                    sock = self._tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
            except OSError:  # the client has already gone
                sock.close()
                continue
            transport = Transport(sock, self._transports.remove)
            transport.receiver = self._receiver(transport)
            self._transports.add(transport)

    def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._loop.remove_reader(self._socket.fileno())
        for transport in list(self._transports):
            transport.abort()
