"""What the simulator saw."""

from dataclasses import dataclass, field
from typing import Any

from .faults import FaultKind


@dataclass(slots=True)
class RecordedRequest:
    """A request that the simulator received, and what it got. It is updated as the reply is sent."""

    method: str
    path: str
    """With the query string."""
    headers: dict[str, str]
    """Names are in lower case."""
    time: float
    """When it arrived, by `time.monotonic()`."""
    connection: int
    """Which connection carried it, from 1."""
    http_version: str = "1.1"
    """`1.1` or `2`."""
    body: dict[str, Any] = field(default_factory=dict)
    prompt: str | None = None
    fault: FaultKind | None = None
    status: int | None = None
    """None if the connection was dropped before a response."""
    tokens_sent: int = 0


@dataclass(slots=True)
class Statistics:
    """The simulator's counts at one moment, since it started."""

    requests: int = 0
    refusals: int = 0
    """Requests turned away by a rate limit, or turned away or cut by an outage."""
    streams_refused: int = 0
    """HTTP/2 streams that got REFUSED_STREAM, or came after a GOAWAY."""
    faults: int = 0
    cancellations: int = 0
    """Background responses that were cancelled."""
    tokens_generated: int = 0
    input_tokens: int = 0
    """Of the requests that got a reply."""
    cached_tokens: int = 0
    """Those of them that the prefix cache held."""
    connections_made: int = 0
    connections_open: int = 0
    streams_open: int = 0
    streams_queued: int = 0
    """The open streams that wait because of `max_running`."""
    peak_streams: int = 0
    max_lag: float = 0.0
    """The most seconds that it has been behind its pace, when overloaded or held up by a slow reader."""
    requests_per_prompt: dict[str, int] = field(default_factory=dict)
    """Empty unless requests are recorded."""
