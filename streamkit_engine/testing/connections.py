"""Give each new connection its version of HTTP, count the connections, and break them on command."""

import math
from typing import TYPE_CHECKING, Literal, get_args

from .http import Handler, Link
from .http1 import Http1Connection
from .options import Options
from .records import Statistics
from .transport import Receiver, Transport

if TYPE_CHECKING:
    from .http2.connection import Http2Connection

Disruption = Literal["reset", "goaway", "goaway_and_close", "refuse", "stall"]


class Connections:
    def __init__(self, options: Options, counts: Statistics, handle: Handler) -> None:
        self._options = options
        self._counts = counts
        self._handle = handle
        self._http2: dict[Link, Http2Connection] = {}

    def accept(self, transport: Transport) -> Receiver:
        self._counts.connections_made += 1
        self._counts.connections_open += 1
        return _Negotiation(self, Link(transport, self._counts.connections_made))

    def speak(self, link: Link) -> Receiver:
        if link.transport.protocol != "h2":
            return Http1Connection(link, self._handle)
        from .http2.connection import Http2Connection  # it needs hpack, which is optional

        limit = self._options.max_concurrent_streams
        self._http2[link] = Http2Connection(link, self._handle, limit, self._counts)
        return self._http2[link]

    def forget(self, link: Link) -> None:
        self._counts.connections_open -= bool(link.number)
        self._http2.pop(link, None)

    def discount(self, link: Link) -> None:
        """Leave out of the counts a connection that only observes or commands the simulator."""
        if link.number and not link.served:
            self._counts.connections_made -= 1
            self._counts.connections_open -= 1
            link.number = 0

    def disrupt(self, how: Disruption, connection: int | None = None, seconds: float | None = None) -> None:
        if how not in get_args(Disruption):
            raise ValueError(f"how must be one of {get_args(Disruption)}, not {how!r}")
        if seconds is not None and (how not in ("refuse", "stall") or not seconds >= 0):
            raise ValueError("seconds is for refuse and stall, and must not be negative")
        chosen = [
            each for link, each in self._http2.items() if link.number and connection in (None, link.number)
        ]
        if not chosen:
            which = "" if connection is None else f" with the number {connection}"
            raise ValueError(f"no HTTP/2 connection{which} is open")
        lasting = math.inf if seconds is None else seconds
        for each in chosen:
            match how:
                case "reset":
                    each.link.transport.reset()
                case "goaway":
                    each.go_away()
                case "goaway_and_close":
                    each.close()
                case "refuse":
                    each.refuse_streams(lasting)
                case "stall":
                    each.stall(lasting)


class _Negotiation:
    """Waits for the first bytes, since only then has the TLS handshake chosen the protocol."""

    def __init__(self, connections: Connections, link: Link) -> None:
        self._connections = connections
        self._link = link
        self._speaker: Receiver | None = None

    def data_received(self, data: bytes) -> None:
        if self._speaker is None:
            self._speaker = self._connections.speak(self._link)
        self._speaker.data_received(data)

    def resume_writing(self) -> None:
        if self._speaker:
            self._speaker.resume_writing()

    def connection_lost(self) -> None:
        if self._speaker:
            self._speaker.connection_lost()
        self._connections.forget(self._link)
