"""When each socket is read.

Tokens arrive one to a packet, and waking for each costs far more than decoding it. So every socket is in one
of three sets:

eager     It is shaking hands, sending, or waiting for its first token. It is read at once.
lazy      It is past its first token. Under load it is read once a tick, or on every second tick in a crowd
          whose sockets are nearly all ready each time. While only a few streams flow, it is read at once.
mixed     It is an HTTP/2 connection with streams of both kinds. It is read at once, but a read makes libcurl
          look at all of its streams, so these sockets rest for `_REST` times as long as they took, and a tick
          at most.

libcurl puts a socket among the eager whenever it changes what it wants of it, and a read moves it on.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import anyio
import pycurl

from ...runtime.descriptors import descriptor_limits, raise_descriptor_limit
from ...runtime.tasks import TICK, next_tick
from .lanes import Lane
from .poller import READ, WRITE, Poller
from .transfer import Transfer

_FEW = 8
_MANY = 100
_MOST = 0.75
_SLICE = 256  # streams read between two looks at the clock
_REST = 3
_POLL_WITHOUT_EPOLL = 0.002
_INTEREST = {pycurl.POLL_IN: READ, pycurl.POLL_OUT: WRITE, pycurl.POLL_INOUT: READ | WRITE}


class Reader:
    def __init__(self, act: Callable[[int, int], object], clock: Callable[[], float]) -> None:
        self.touched: list[Transfer] = []
        """The transfers for which libcurl has collected bytes."""
        self.flowing = 0
        self._act, self._clock = act, clock
        self._eager, self._lazy, self._mixed = Poller(), Poller(), Poller()
        self._lanes: dict[int, Lane] = {}  # by socket
        self._unread: list[tuple[int, int]] = []  # of this round of the lazy sockets
        self._next_round = self._lazy_at = self._mixed_at = -math.inf
        self._batching = False
        self._raise_limit_at: float = descriptor_limits()[0] // 2

    def close(self) -> None:
        for poller in self._eager, self._lazy, self._mixed:
            poller.close()

    def watch(self, what: int, fd: int, *_: object) -> None:
        """libcurl's socket callback."""
        if fd >= self._raise_limit_at:  # descriptors are given out lowest first, so half are in use
            self._raise_limit_at = math.inf
            raise_descriptor_limit()
        if what == pycurl.POLL_REMOVE and fd in self._lanes:
            self._lanes.pop(fd).sockets.discard(fd)
        try:
            for poller in self._eager, self._lazy, self._mixed:
                if fd in poller.watched:
                    poller.remove(fd)
            if what in _INTEREST:
                self._eager.add(fd, _INTEREST[what])
        except OSError:  # at worst the transfer runs into its time limit, and the others go on
            pass

    def sort(self, lane: Lane) -> None:
        """The lane has begun, or ceased, to wait for a first token."""
        source, target = (self._lazy, self._mixed) if lane.unanswered else (self._mixed, self._lazy)
        for fd in lane.sockets & source.watched.keys():
            with suppress(OSError):
                source.remove(fd)
                target.add(fd, READ)

    def read(self) -> float:
        """Read all that is due. Returns when more will be, whatever `wait` says."""
        self._read_eager()
        now = self._clock()
        if self._mixed.watched and now >= self._mixed_at:
            self._read_at_once(self._mixed.ready())
            self._mixed_at = now + min((self._clock() - now) * (1 + _REST), TICK)
            now = self._clock()
        if now >= self._lazy_at or self.flowing <= _FEW:
            self._lazy_at = self._read_lazy(now)
        resting = bool(self._mixed.watched) and now < self._mixed_at
        self._wake_on(self._mixed, not resting)
        self._wake_on(self._lazy, not self._batching)
        return min(self._lazy_at if self._batching else math.inf, self._mixed_at if resting else math.inf)

    def _read_eager(self) -> None:
        watched, touched = self._eager.watched, self.touched
        for fd, _ in self._eager.ready():
            if fd not in watched or fd in (self._lazy.descriptor, self._mixed.descriptor):
                continue
            self._act(fd, watched[fd])  # the two sets of flags have the same values
            if not touched:
                continue
            transfer = touched[0]
            if transfer.lane:
                transfer.lane.heard_at = self._clock()
            self.deliver()
            if watched.get(fd) != READ:
                continue
            if transfer.lane and transfer.lane.multiplexed and transfer.request.connection.batch_reads:
                lane = self._lanes[fd] = transfer.lane
                lane.sockets.add(fd)
                self._eager.remove(fd)
                (self._mixed if lane.unanswered else self._lazy).add(fd, READ)
            elif transfer.flowing:
                self._eager.remove(fd)
                self._lazy.add(fd, READ)

    def _read_at_once(self, ready: list[tuple[int, int]]) -> None:
        act = self._act
        for fd, _ in ready:
            act(fd, READ)
        if self._lanes:
            now = self._clock()
            for fd, _ in ready:
                if fd in self._lanes:
                    self._lanes[fd].heard_at = now
        self.deliver()

    def _read_lazy(self, now: float) -> float:
        """Returns when to do so again."""
        sockets = len(self._lazy.watched)
        if not self._unread:
            self._unread = self._lazy.ready()[::-1] if sockets else []
            self._batching = bool(self._unread) and self.flowing > _FEW
            # A read costs more than the tokens in it, but waiting saves reads only where tokens come fast.
            fast_crowd = self.flowing > _MANY and len(self._unread) > sockets * _MOST
            self._next_round = next_tick(now) + TICK * fast_crowd if self._batching else -math.inf
        unread, size = self._unread, max(_SLICE * sockets // max(self.flowing, sockets, 1), 1)
        while unread:
            some = unread[-size:]
            del unread[-size:]
            self._read_at_once(some)
            if unread and self._clock() > now + TICK:
                return -math.inf  # we are behind, but the flush and other tasks need not be
        return self._next_round

    def deliver(self) -> None:
        for transfer in self.touched:
            transfer.deliver()
        self.touched.clear()

    def _wake_on(self, poller: Poller, wanted: bool) -> None:
        """A poller is itself readable while any of its sockets is, so the eager one can watch it."""
        if poller.descriptor is not None and wanted != (poller.descriptor in self._eager.watched):
            if wanted:
                self._eager.add(poller.descriptor, READ)
            else:
                self._eager.remove(poller.descriptor)

    async def wait(self, *, busy: bool) -> None:
        """Until a socket is to be read at once."""
        if self._eager.descriptor is None:
            await anyio.sleep(_POLL_WITHOUT_EPOLL if busy else math.inf)
        else:
            await anyio.wait_readable(self._eager.descriptor)
