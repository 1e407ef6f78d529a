"""A request that asks for no answer, such as one for a list of models, goes through once and as it is."""

import math
from collections.abc import Callable, Sequence

import anyio

from ..adapters.formats.dialect import Failure
from ..errors import ConnectFailed, StreamError, StreamTimeout
from ..policies import Timeouts
from ..providers.curl.transfer import Connection, Transfer
from ..providers.curl.transport import Transport
from .call import Call, Caller, Headers, Target
from .upstream import redacted, request_for, send, wait_for


class Passage:
    """One such request."""

    def __init__(
        self, transport: Transport, connection: Connection, timeouts: Timeouts, caller: Caller
    ) -> None:
        self._transport, self._connection, self._caller = transport, connection, caller
        self._idle = timeouts.idle or math.inf
        self._scope = anyio.move_on_after(timeouts.first_chunk)
        self._begun = False

    async def run(self, call: Call, targets: Sequence[Target]) -> None:
        """The first of `targets` that can be reached gets it."""
        try:
            with self._scope:
                await self._ask(call, targets)
            if self._scope.cancelled_caught:
                raise StreamTimeout("the provider did not answer in time")
        except StreamError as error:
            if self._begun:
                self._caller.abort()
            else:
                self._caller.refuse(
                    None, Failure(504 if isinstance(error, StreamTimeout) else 502, str(error))
                )

    async def _ask(self, call: Call, targets: Sequence[Target]) -> None:
        for target in targets:
            request = request_for(target, call.method, call.body, self._connection)
            try:
                refusal = await send(self._transport, request, self._receiver)
            except ConnectFailed:
                if target is targets[-1]:
                    raise
                continue
            if refusal:
                self._caller.respond(refusal.status, refusal.headers, redacted(refusal.body, targets))
            else:
                self._caller.end()
            return

    def _receiver(self, transfer: Transfer, status: int, headers: Headers) -> Callable[[bytes], None]:
        caller = self._caller

        def on_body(data: bytes) -> None:
            caller.write(data)
            self._renew()
            if caller.behind:
                self._scope.deadline = math.inf
                wait_for(caller, self._transport, transfer, self._renew)

        self._begun = True
        caller.begin(status, headers)
        return on_body

    def _renew(self) -> None:
        self._scope.deadline = anyio.current_time() + self._idle
