"""One task drives every transfer, through libcurl's multi interface.

A transfer waits for its turn (handshakes.py), gets a handle (transfer.py) and perhaps a lane (lanes.py), and
is read (reader.py) until it has finished. It is removed by the task that sent it, which may be cancelled at
any point.
"""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import Any, Self

import anyio
import pycurl
from anyio.abc import TaskGroup

from ...errors import ConnectionLost
from ...runtime.descriptors import descriptor_limits
from ...runtime.tasks import loop_clock, task_group
from .handshakes import Handshakes
from .lanes import Lane, Lanes
from .reader import Reader
from .transfer import Connection, Handle, OnHead, Request, Transfer, curl_error

_SPARE_DESCRIPTORS = 64
_SPARE_HANDLES = 256
_LARGE_BODY = 2**16  # an idle handle would keep its last one in memory


class Transport(anyio.AsyncContextManagerMixin):
    def __init__(self) -> None:
        self._transfers: set[Transfer] = set()
        self._running: dict[pycurl.Curl, Transfer] = {}
        self._spare: defaultdict[Connection, list[Handle]] = defaultdict(list)
        self._handshakes = Handshakes()
        self._lanes = Lanes()
        self._unshared: set[Transfer] = set()  # those that may each need a descriptor
        self._maybe_idle: Counter[str] = Counter()  # connections by host: never fewer than there are
        self._timer = math.inf
        self._tasks: TaskGroup | None = None
        self._loop: object = None

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        self._clock = loop_clock()
        self._nap: anyio.CancelScope | None = None
        self._capacity = _connection_capacity()
        self._multi = multi = pycurl.CurlMulti()
        with (
            closing(Reader(multi.socket_action, self._clock)) as self._reader,
            closing(self._lanes),
            closing(multi),
        ):
            multi.setopt(pycurl.M_SOCKETFUNCTION, self._reader.watch)
            multi.setopt(pycurl.M_TIMERFUNCTION, self._set_timer)
            multi.setopt(pycurl.M_MAXCONNECTS, self._capacity)
            try:
                async with task_group() as tasks:
                    # It outlasts a cancellation, since a stream may have a last request to make.
                    pumping = anyio.CancelScope(shield=True)
                    tasks.start_soon(self._pump, pumping)
                    self._tasks, self._loop = tasks, (self._clock, threading.get_ident())
                    try:
                        yield self
                    finally:
                        self._tasks = None
                        pumping.cancel()
                        tasks.cancel_scope.cancel()
            finally:
                self._loop = None
                for transfer in list(self._transfers):
                    transfer.finish(ConnectionLost("the client was closed", retryable=False))
                    self._remove(transfer)
                while self._spare:
                    for handle in self._spare.popitem()[1]:
                        handle.curl.close()

    def require_open(self) -> None:
        if self._loop != (loop_clock(), threading.get_ident()):
            raise RuntimeError(
                "the client was opened in another event loop: make one for each loop, or use a SyncClient"
                if self._loop
                else "the client is not open: run its streams inside `async with Client(...)`"
            )

    async def send(self, request: Request, on_head: OnHead) -> None:
        """Return when the reply has ended. `on_head` sets the transfer's `on_body`."""
        self.require_open()
        transfer = Transfer(request, on_head)
        self._transfers.add(transfer)
        self._handshakes.join(transfer)
        self._wake_by(-math.inf)
        try:
            await transfer.ended.wait()
        finally:
            self._remove(transfer)
        if transfer.error:
            raise transfer.error

    async def detach(self, task: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `task` in the background until the transport closes. If it has closed, run it here."""
        if self._tasks:
            self._tasks.start_soon(task)
        else:
            await task()

    def pause(self, transfer: Transfer, paused: bool = True) -> None:
        """Stop reading a reply whose consumer is behind, or go on. The server then waits too."""
        if transfer.handle and not transfer.finished:
            transfer.handle.curl.pause(pycurl.PAUSE_RECV if paused else pycurl.PAUSE_CONT)
            self._wake_by(-math.inf)

    def mark_flowing(self, transfer: Transfer) -> None:
        """Its first token has come, so the rest may be read in batches."""
        lane = transfer.lane
        if transfer.request.connection.batch_reads and not transfer.finished:
            transfer.flowing = True
            self._reader.flowing += 1
            if lane:
                lane.unanswered -= 1
                if not lane.unanswered:
                    self._reader.sort(lane)

    def _start(self, transfer: Transfer, now: float) -> None:
        connection, host = transfer.request.connection, transfer.host
        spare = self._spare.get(connection)
        handle = spare.pop() if spare else Handle(connection, self._reader.touched, self._handshakes.leave)
        transfer.start_on(handle)
        lane = transfer.lane = self._lanes.enter(transfer, len(self._running), now)
        if lane:
            handle.curl.setopt(pycurl.SHARE, lane.share)
            if lane.multiplexed is None:
                handle.spy(partial(self._lanes.sent, lane))
                lane.spies.append(transfer)
            if lane.unanswered == 1:
                self._reader.sort(lane)
        if not (lane and self._lanes.multiplexes.get(host)):
            self._unshared.add(transfer)
        handle.set(
            pycurl.HTTP_VERSION, pycurl.CURL_HTTP_VERSION_2TLS if lane else pycurl.CURL_HTTP_VERSION_1_1
        )
        handle.set(pycurl.PIPEWAIT, bool(lane))
        # Or libcurl would search every busy connection for one to reuse.
        handle.set(pycurl.FRESH_CONNECT, connection.fresh or not (lane or self._maybe_idle[host]))
        if not lane and self._maybe_idle[host]:
            self._maybe_idle[host] -= 1
        self._running[handle.curl] = transfer
        self._multi.add_handle(handle.curl)

    def _settle_lane(self, lane: Lane) -> None:
        """Its first request has gone, so its protocol is known."""
        spies, lane.spies = lane.spies, []
        for transfer in spies:
            assert transfer.handle
            transfer.handle.spy(None)
            if lane.multiplexed:
                self._unshared.discard(transfer)
            elif self._handshakes.is_connecting(transfer) and not transfer.finished:
                self._stop(transfer)
                self._start(transfer, self._clock())

    def _remove(self, transfer: Transfer) -> None:
        if transfer not in self._transfers:
            return
        self._transfers.remove(transfer)
        self._unshared.discard(transfer)
        self._reader.flowing -= transfer.flowing
        self._handshakes.leave(transfer)
        if self._handshakes.deadline < math.inf:  # its place may be another's now
            self._wake_by(-math.inf)
        self._stop(transfer)

    def _stop(self, transfer: Transfer) -> None:
        handle, transfer.handle = transfer.handle, None
        if handle is None:
            return
        del self._running[handle.curl]
        self._multi.remove_handle(handle.curl)
        lane = transfer.lane
        if lane:
            handle.curl.unsetopt(pycurl.SHARE)
            if transfer in lane.spies:
                lane.spies.remove(transfer)
                handle.spy(None)
            self._lanes.leave(transfer, self._clock())
            self._reader.sort(lane)
        else:
            self._maybe_idle[transfer.host] += 1
        self._keep_or_close(handle, transfer)

    def _keep_or_close(self, handle: Handle, last: Transfer) -> None:
        handle.transfer, request, spare = None, last.request, self._spare[handle.connection]
        if last.error or not last.finished or request.method or len(spare) >= _SPARE_HANDLES:
            handle.curl.close()
            return
        if len(request.body or b"") > _LARGE_BODY:
            handle.curl.setopt(pycurl.POSTFIELDS, b"")
        handle.head.clear()  # trailers
        spare.append(handle)

    def _set_timer(self, milliseconds: int) -> None:
        self._timer = math.inf if milliseconds < 0 else self._clock() + milliseconds / 1000
        if self._nap:
            self._wake_by(self._timer)

    def _wake_by(self, moment: float) -> None:
        if self._nap and moment < self._nap.deadline:
            self._nap.deadline = moment

    async def _pump(self, life: anyio.CancelScope) -> None:
        reader, handshakes = self._reader, self._handshakes
        with life:
            while True:
                read_at = reader.read()
                now = self._clock()
                for transfer in handshakes.admit(now) if len(self._unshared) < self._capacity else ():
                    self._start(transfer, now)
                    if len(self._unshared) >= self._capacity:
                        break
                if self._timer <= self._clock():
                    self._timer = math.inf
                    self._multi.socket_action(pycurl.SOCKET_TIMEOUT, 0)
                    reader.deliver()
                self._collect_finished()
                while self._lanes.found_out:
                    self._settle_lane(self._lanes.found_out.pop())
                start_at = handshakes.deadline if len(self._unshared) < self._capacity else math.inf
                with anyio.move_on_at(min(self._timer, start_at, read_at)) as self._nap:
                    await reader.wait(busy=bool(self._transfers))
                self._nap = None

    def _collect_finished(self) -> None:
        _, succeeded, failed = self._multi.info_read()
        for curl in succeeded:
            self._running[curl].finish(None)
        for curl, code, message in failed:
            self._running[curl].finish(curl_error(code, message))


def _connection_capacity() -> int:
    """How many connections fit under the descriptor limit. Requests beyond that wait."""
    _, highest = descriptor_limits()
    return max(highest - _SPARE_DESCRIPTORS, highest // 2)
