"""One attempt's body, from the transport to its reader, no faster than the caller takes it."""

from collections.abc import Callable
from functools import partial

from ..providers.curl.transfer import Transfer
from ..providers.curl.transport import Transport
from ..resume.attempt import LiveAttempt
from .call import Caller
from .upstream import wait_for
from .verdict import Collector
from .watch import Watch


class Flow:
    __slots__ = ("_attempt", "_caller", "_is_flowing", "_reader", "_transfer", "_transport")

    def __init__(
        self, transport: Transport, reader: Watch | Collector, attempt: LiveAttempt, caller: Caller
    ) -> None:
        self._transport, self._reader, self._attempt, self._caller = transport, reader, attempt, caller
        self._transfer: Transfer | None = None
        self._is_flowing = False

    def open(self, transfer: Transfer) -> Callable[[bytes], None]:
        self._transfer = transfer
        return self._feed

    def _feed(self, data: bytes) -> None:
        attempt, caller, transfer = self._attempt, self._caller, self._transfer
        if transfer is None:
            return
        self._reader.feed(data)
        transfer.on_body = self._reader.shortcut(caller, self._feed)
        if attempt.ended:
            return
        if attempt.started and not self._is_flowing:
            self._is_flowing = True
            self._transport.mark_flowing(transfer)
        if caller.behind:
            attempt.hold_deadline()
            wait_for(caller, self._transport, transfer, partial(attempt.push, []))

    def close(self) -> None:
        if self._transfer:
            self._transfer.on_body = self._feed  # in place of a run, which would still send
        self._transfer = self._caller.on_ready = None
