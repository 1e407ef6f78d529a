"""Send one reply down a connection, on time, and commit its fault."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from time import monotonic

from .answers import Generation
from .conversation import Refusal
from .faults import CUTS, Fault, FaultKind
from .formats.base import DONE, Format, Steps
from .framing import Framing
from .http import Channel
from .pacer import Pacer
from .records import RecordedRequest

_UNPACED_BATCH = 128
_RENDERED_AHEAD = 16
_KEEP_ALIVE_INTERVAL = 0.05
_RESET_DELAY = 0.02  # a reset can discard data that the client has not read yet


@dataclass
class Script:
    """A reply ready to send. Delta n, from 0, is due at `first_due + n * interval`."""

    format: Format
    generation: Generation
    steps: Steps
    deltas: int
    first_due: float
    interval: float
    in_background: bool = False


def cut_point(fault: Fault | None, deltas: int) -> int:
    """How many of the deltas are sent before the fault."""
    if fault is None or fault.kind not in CUTS or fault.kind == FaultKind.SHORTER_RETRY:
        return deltas
    if fault.kind == FaultKind.CUT_TOOL_CALL:
        return max(0, deltas - 1)
    return deltas // 2 if fault.after is None else min(fault.after, deltas)


class Playback:
    def __init__(
        self,
        connection: Channel,
        script: Script,
        fault: Fault | None,
        record: RecordedRequest,
        pacer: Pacer,
        on_end: Callable[["Playback"], None],
    ) -> None:
        self.connection = connection
        self._transport = connection.transport
        self.script = script
        self.record = record
        self.queued = False
        """It sends its headers, and then waits for `leave_queue`."""
        self._fault = fault if fault and fault.kind in CUTS else None
        self._pacer = pacer
        self._on_end = on_end
        self._framing = Framing(script.generation.quirks, connection)
        self._stop_at = cut_point(fault, script.deltas)
        self._interval = script.interval
        self._due = script.first_due
        self._ready: list[bytes] = []
        self._ended = False

    def start(self, headers: dict[str, str]) -> None:
        script, framing, headers = self.script, self._framing, self._framing.headers | headers
        if self._fits_one_write():
            self.record.tokens_sent = script.deltas
            self._release()
            self.connection.begin(headers, b"".join(map(framing.encode, script.steps)), end=True)
            return
        self.connection.on_lost = self._release
        self.connection.begin(headers, framing.encode(next(script.steps)))
        if not self.queued:
            self._play()

    def _fits_one_write(self) -> bool:
        script = self.script
        plain = not (self._fault or script.generation.quirks or self.queued or self._interval)
        return plain and script.deltas <= _UNPACED_BATCH and script.first_due <= monotonic()

    def leave_queue(self) -> None:
        self.queued = False
        self.script.first_due += monotonic() - self.record.time
        self._due = self.script.first_due
        self._pacer.call_at(
            self._due, self._send
        )  # never at once: each ending would start the next within it

    def _play(self) -> None:
        self._due = self.script.first_due + self.record.tokens_sent * self._interval
        if self._due > monotonic():
            self._pacer.call_at(self._due, self._send)
        else:
            self._send()

    def _send(self) -> None:
        """The hot path: once per token."""
        transport, ready = self._transport, self._ready
        if transport.unsent or transport.closing or not ready:
            self._prepare()
            return
        self.record.tokens_sent += 1
        transport.write(ready.pop())
        self._due += self._interval
        if ready or self.record.tokens_sent < self._stop_at:
            self._pacer.call_at(self._due, self._send)
        else:
            self._finish()

    def _prepare(self) -> None:
        if self._ended or self._transport.closing:
            return
        left = self._stop_at - self.record.tokens_sent
        if self._transport.unsent:
            self.connection.on_writable = self._send
        elif not left:
            self._finish()
        elif self._interval:
            # Among thousands of streams, rendering one token at a time misses the CPU's cache each time.
            self._ready = self._render(min(left, _RENDERED_AHEAD))[::-1]
            self._send()
        else:
            batch = self._render(min(left, _UNPACED_BATCH))
            self.record.tokens_sent += len(batch)
            self._transport.write(b"".join(batch))
            if len(batch) == left:
                self._finish()
            else:
                asyncio.get_running_loop().call_soon(self._prepare)

    def _render(self, count: int) -> list[bytes]:
        return list(map(self._framing.encode, islice(self.script.steps, count)))

    def _finish(self) -> None:
        script, fault = self.script, self._fault
        if fault is None:
            ending, quirks = next(script.steps), script.generation.quirks
            if FaultKind.LINGER_WITHOUT_DONE in quirks:
                self._write(ending.removesuffix(DONE))
            elif FaultKind.LINGER in quirks:
                self._write(ending)
            else:
                self.end(ending)
            return
        match fault.kind:
            case FaultKind.RESET:
                self._pacer.call_at(monotonic() + _RESET_DELAY, self._reset)
            case FaultKind.CLOSE:
                self._release()
                self._transport.close()
            case FaultKind.EOF_IN_EVENT:
                self.end(_half_an_event(next(script.steps)))
            case FaultKind.CUT_TOOL_CALL if script.format.request.format == "gemini":  # its calls come whole
                self.end(_half_an_event(next(script.steps)))
            case FaultKind.BARE_DONE:
                self.end(DONE)
            case FaultKind.LATE_ERROR:
                self.end(script.format.error_event(simulated_refusal(fault.status or 529)))
            case FaultKind.STALL | FaultKind.SILENT_STALL:
                self._stall(fault)
            case _:
                self.end()

    def _stall(self, fault: Fault) -> None:
        def keep_alive() -> None:
            if self._fault and not self._ended:
                if not self._transport.unsent:
                    self._write(self.script.format.keep_alive)
                self._pacer.call_at(monotonic() + _KEEP_ALIVE_INTERVAL, keep_alive)

        def go_on() -> None:
            self._fault, self._stop_at = None, self.script.deltas
            self.script.first_due += fault.seconds or 0
            self._play()

        if fault.kind == FaultKind.STALL:
            keep_alive()
        if fault.seconds is not None:
            self._pacer.call_at(monotonic() + fault.seconds, go_on)

    def _reset(self) -> None:
        if self._ended:
            return
        if self._transport.unsent:
            self._pacer.call_at(monotonic() + _RESET_DELAY, self._reset)
        else:
            self.cut()

    def _write(self, events: bytes) -> None:
        self._transport.write(self._framing.encode(events))

    def end(self, events: bytes = b"") -> None:
        """End the response properly, whether or not the reply is whole."""
        self._release()  # first, so that a client that has seen the end finds it counted
        self.connection.end(self._framing.encode(events) + self._framing.end())

    def cut(self) -> None:
        self._release()
        self._transport.reset()

    def _release(self) -> None:
        self._ended = True
        self._ready.clear()
        self.connection.on_lost = self.connection.on_writable = None
        self._on_end(self)


def _half_an_event(events: bytes) -> bytes:
    start = events.find(b"data:")
    return events[: (start + events.find(b"\n", start)) // 2 + 1]


def simulated_refusal(status: int) -> Refusal:
    messages = {429: "Rate limit reached.", 503: "The service is unavailable.", 529: "Overloaded."}
    return Refusal(status, messages.get(status, f"The request failed with status {status}.") + " (simulated)")
