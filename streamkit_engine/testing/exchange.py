"""One request on its way through the simulator, and the responses to it that are not streams."""

from dataclasses import dataclass, field

from .conversation import Refusal
from .faults import Fault, FaultKind
from .formats import format_for
from .formats.base import Format
from .http import Channel, HTTPRequest, dump
from .limits import retry_after_headers
from .playback import simulated_refusal
from .records import RecordedRequest

_HTML = b"<!DOCTYPE html>\n<html><body><h1>Please sign in to the network</h1></body></html>\n"


@dataclass(slots=True)
class Exchange:
    channel: Channel
    http: HTTPRequest
    record: RecordedRequest
    headers: dict[str, str] = field(default_factory=dict)

    def respond(self, status: int, body: bytes) -> None:
        self.record.status = status
        self.channel.respond(status, body, self.headers)

    def refuse(self, refusal: Refusal, *, status: int | None = None) -> None:
        format = format_for(self.http.path) or Format
        self.respond(status or refusal.status, dump(format.error(refusal)))

    def fail_early(self, fault: Fault) -> bool:
        """Commit the fault if it is one that takes the place of the reply."""
        self.headers |= retry_after_headers(fault.retry_after)
        match fault.kind:
            case FaultKind.STATUS:
                self.refuse(simulated_refusal(fault.status or 500))
            case FaultKind.QUOTA:
                message = "You exceeded your current quota. (simulated)"
                self.refuse(Refusal(fault.status or 429, message, code="insufficient_quota"))
            case FaultKind.ERROR_BODY:
                self.refuse(simulated_refusal(fault.status or 500), status=200)
            case FaultKind.HTML_BODY:
                self.headers["content-type"] = "text/html"
                self.respond(fault.status or 200, _HTML)
            case FaultKind.EMPTY_BODY:
                self.headers["content-type"] = "text/event-stream"
                self.respond(fault.status or 200, b"")
            case FaultKind.REDIRECT:
                self.headers["location"] = fault.location or self.http.target
                self.respond(fault.status or 307, b"")
            case FaultKind.STALE_CONNECTION:
                self.channel.refuse()
            case _:
                return False
        return True
