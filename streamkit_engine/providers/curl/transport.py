"""One task drives every transfer, through libcurl's multi interface.

Tokens arrive one to a packet, and waking for each costs far more than decoding it. So under load
the sockets that are past their first token are read once a tick, and a crowd of fast ones every
second tick. Handshakes and first tokens never wait, nor does anything while only a few streams flow.
"""

import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, Self

import anyio
import pycurl
from anyio.abc import TaskGroup

from ...errors import ConnectionLost
from ...runtime.descriptors import descriptor_limits, raise_descriptor_limit
from ...runtime.tasks import TICK, loop_clock, next_tick, task_group
from .handshakes import Handshakes
from .poller import READ, WRITE, Poller
from .transfer import Request, Transfer, curl_error

_FEW = 8
_MANY = 100
_MOST = 0.75
_SLICE = 256  # sockets read between two looks at the clock
_SPARE_DESCRIPTORS = 64
_POLL_WITHOUT_EPOLL = 0.002
_INTEREST = {pycurl.POLL_IN: READ, pycurl.POLL_OUT: WRITE, pycurl.POLL_INOUT: READ | WRITE}


class Transport(anyio.AsyncContextManagerMixin):
    def __init__(self) -> None:
        self._transfers: dict[pycurl.Curl, Transfer] = {}
        self._touched: list[Transfer] = []
        self._unread: list[tuple[int, int]] = []  # of this round of the lazy sockets
        self._next_round = -math.inf
        self._handshakes = Handshakes()
        self._flowing = 0
        self._maybe_idle: Counter[str] = Counter()  # connections by host: never fewer than there are
        self._timer = math.inf
        self._batching = False
        self._open = False
        self._tasks: TaskGroup | None = None

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        self._clock = loop_clock()
        self._nap: anyio.CancelScope | None = None
        capacity = _connection_capacity()
        self._raise_limit_at: float = descriptor_limits()[0] // 2
        self._connections = anyio.Semaphore(capacity, fast_acquire=True)
        with closing(Poller()) as self._eager, closing(Poller()) as self._lazy:
            self._multi = multi = pycurl.CurlMulti()
            multi.setopt(pycurl.M_SOCKETFUNCTION, self._watch_socket)
            multi.setopt(pycurl.M_TIMERFUNCTION, self._set_timer)
            multi.setopt(pycurl.M_MAXCONNECTS, capacity)
            self._open, self._batching = True, True
            try:
                async with task_group() as tasks:
                    # It outlasts a cancellation, since a stream may have a last request to make.
                    pumping = anyio.CancelScope(shield=True)
                    tasks.start_soon(self._pump_within, pumping)
                    self._tasks = tasks
                    try:
                        yield self
                    finally:
                        self._tasks = None
                        pumping.cancel()
                        tasks.cancel_scope.cancel()
            finally:
                self._open = False
                for transfer in list(self._transfers.values()):
                    transfer.finish(_closed())
                    self._remove(transfer)
                multi.close()

    async def send(self, request: Request, on_head: Callable[[Transfer, int, dict[str, str]], None]) -> None:
        """Return when the reply has ended. `on_head` sets the transfer's `on_body`."""
        if not self._open:
            raise RuntimeError("the client is not open: run its streams inside `async with Client(...)`")
        async with self._connections:
            if not self._open:
                raise _closed()
            transfer = Transfer(request, self._touched, self._handshakes.leave, on_head)
            self._transfers[transfer.handle] = transfer
            self._handshakes.join(transfer)
            self._wake_by(-math.inf)
            try:
                await transfer.finished.wait()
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
        if transfer.handle in self._transfers and not transfer.finished.is_set():
            transfer.handle.pause(pycurl.PAUSE_RECV if paused else pycurl.PAUSE_CONT)
            self._wake_by(-math.inf)

    def mark_flowing(self, transfer: Transfer) -> None:
        if transfer.connection.batch_reads:
            transfer.flowing = True
            self._flowing += 1

    def _start(self, transfer: Transfer) -> None:
        if self._maybe_idle[transfer.host]:
            self._maybe_idle[transfer.host] -= 1
        elif not transfer.connection.http2:  # or libcurl would search every busy connection for one to reuse
            transfer.handle.setopt(pycurl.FRESH_CONNECT, 1)
        transfer.started = True
        self._multi.add_handle(transfer.handle)

    def _remove(self, transfer: Transfer) -> None:
        if not self._transfers.pop(transfer.handle, None):
            return
        self._flowing -= transfer.flowing
        self._handshakes.leave(transfer)
        if self._handshakes.deadline < math.inf:  # its place may be another's now
            self._wake_by(-math.inf)
        if transfer.started:
            self._multi.remove_handle(transfer.handle)
            self._maybe_idle[transfer.host] += 1
        transfer.handle.close()

    def _watch_socket(self, what: int, fd: int, *_: object) -> None:
        if fd >= self._raise_limit_at:  # descriptors are given out lowest first, so half are in use
            self._raise_limit_at = math.inf
            raise_descriptor_limit()
        with suppress(OSError):  # at worst the transfer runs into its time limit, and the others go on
            for poller in self._eager, self._lazy:
                if fd in poller.watched:
                    poller.remove(fd)
            if what in _INTEREST:
                self._eager.add(fd, _INTEREST[what])

    def _set_timer(self, milliseconds: int) -> None:
        self._timer = math.inf if milliseconds < 0 else self._clock() + milliseconds / 1000
        self._wake_by(self._timer)

    def _wake_by(self, moment: float) -> None:
        if self._nap and moment < self._nap.deadline:
            self._nap.deadline = moment

    async def _pump_within(self, scope: anyio.CancelScope) -> None:
        with scope:
            await self._pump()

    async def _pump(self) -> None:
        read_at = -math.inf
        while True:
            self._serve_eager()
            now = self._clock()
            if now >= read_at or self._flowing <= _FEW:
                read_at = self._serve_lazy(now)
            for transfer in self._handshakes.admit(now):
                self._start(transfer)
            if self._timer <= self._clock():
                self._timer = math.inf
                self._multi.socket_action(pycurl.SOCKET_TIMEOUT, 0)
            self._deliver()
            self._collect_finished()
            wake_at = min(self._timer, self._handshakes.deadline, read_at if self._batching else math.inf)
            with anyio.move_on_at(wake_at) as self._nap:
                await self._wait_for_sockets()
            self._nap = None

    def _serve_eager(self) -> None:
        watched = self._eager.watched
        for fd, _ in self._eager.ready():
            if fd == self._lazy.descriptor or fd not in watched:
                continue
            self._multi.socket_action(fd, watched[fd])  # the two sets of flags have the same values
            transfers = self._touched[:]
            self._deliver()
            if watched.get(fd) == READ and any(transfer.flowing for transfer in transfers):
                self._eager.remove(fd)
                self._lazy.add(fd, READ)

    def _serve_lazy(self, now: float) -> float:
        """Returns when to do so again."""
        if not self._unread:
            self._unread = self._lazy.ready()[::-1]
            self._set_batching(bool(self._unread) and self._flowing > _FEW)
            # A read costs more than the tokens in it, but waiting saves reads only where tokens come fast.
            fast_crowd = self._flowing > _MANY and len(self._unread) > self._flowing * _MOST
            self._next_round = next_tick(now) + TICK * fast_crowd if self._batching else -math.inf
        act, unread = self._multi.socket_action, self._unread
        while unread:
            for fd, _ in unread[-_SLICE:]:
                act(fd, READ)
            del unread[-_SLICE:]
            self._deliver()
            if unread and self._clock() > now + TICK:
                return -math.inf  # we are behind, but the flush and other tasks need not be
        return self._next_round

    def _deliver(self) -> None:
        for transfer in self._touched:
            transfer.deliver()
        self._touched.clear()

    def _collect_finished(self) -> None:
        _, succeeded, failed = self._multi.info_read()
        for handle in succeeded:
            self._transfers[handle].finish(None)
        for handle, code, message in failed:
            self._transfers[handle].finish(curl_error(code, message))

    def _set_batching(self, batching: bool) -> None:
        """Unless we batch, the lazy sockets wake us too: their poller is watched by the other."""
        if batching != self._batching and self._lazy.descriptor is not None:
            if batching:
                self._eager.remove(self._lazy.descriptor)
            else:
                self._eager.add(self._lazy.descriptor, READ)
        self._batching = batching

    async def _wait_for_sockets(self) -> None:
        if self._eager.descriptor is None:
            await anyio.sleep(_POLL_WITHOUT_EPOLL if self._transfers else math.inf)
        else:
            await anyio.wait_readable(self._eager.descriptor)


def _closed() -> ConnectionLost:
    return ConnectionLost("the client was closed", retryable=False)


def _connection_capacity() -> int:
    """How many connections fit under the descriptor limit. Requests beyond that wait."""
    _, highest = descriptor_limits()
    return max(highest - _SPARE_DESCRIPTORS, highest // 2)
