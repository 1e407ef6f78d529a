"""Which requests share an HTTP/2 connection.

A connection of its own costs a stream 100 KB and a handshake, but one that breaks cuts only that stream. So a
small job keeps to HTTP/1.1, and requests are multiplexed only beyond `_CROWD` at once.

libcurl would put a new request on any connection that has room, even one that has stalled. So we choose: a
lane is a connection pool of libcurl's with no more requests than one connection takes.

- New requests go to the same lane until it is full, so that few lanes are waiting for first tokens.
- A lane whose requests have all been silent for `_SILENT` seconds takes no more. If one is given up
  meanwhile, the lane is retired: it never takes another, and is closed when it is empty.
- A lane's first request shows whether its host speaks HTTP/2. If not, the host gets no more lanes, and the
  requests that were waiting for that connection start again on their own: libcurl would leave them waiting.
"""

import pycurl

from .transfer import Transfer

_CROWD = 256
_WIDTH = 100  # the least that HTTP/2 recommends, and what most servers allow
_SILENT = 2.0


class Lane:
    def __init__(self, host: str) -> None:
        self.host = host
        self.share = pycurl.CurlShare()
        self.share.setopt(pycurl.SH_SHARE, pycurl.LOCK_DATA_CONNECT)
        self.requests = 0
        self.unanswered = 0
        """Those of its requests that wait for their first token."""
        self.heard_at = 0.0
        self.multiplexed: bool | None = None
        """None until a request has been sent."""
        self.spies: list[Transfer] = []
        self.retired = False
        self.sockets: set[int] = set()


class Lanes:
    def __init__(self) -> None:
        self.multiplexes: dict[str, bool] = {}
        """By host, once a request has shown it."""
        self.found_out: list[Lane] = []
        self._lanes: dict[str, list[Lane]] = {}  # for each host, with the one that is being filled last

    def enter(self, transfer: Transfer, under_way: int, now: float) -> Lane | None:
        """The lane for a request that is about to start, if it is to have one."""
        wanted = transfer.request.connection.http2
        if not (wanted or (wanted is None and under_way >= _CROWD)):
            return None
        if not (transfer.host.startswith("https:") and self.multiplexes.get(transfer.host, True)):
            return None
        lanes = self._lanes.setdefault(transfer.host, [])
        if not (lanes and _has_room(lanes[-1], now)):
            roomy = [lane for lane in lanes if _has_room(lane, now)]
            lane = min(roomy, key=lambda lane: lane.requests) if roomy else Lane(transfer.host)
            lanes[:] = [*(other for other in lanes if other is not lane), lane]
        lane = lanes[-1]
        if not lane.requests:
            lane.heard_at = now
        lane.requests += 1
        lane.unanswered += 1
        return lane

    def sent(self, lane: Lane, multiplexed: bool) -> None:
        """From inside libcurl, so the transport acts on it later."""
        if lane.multiplexed is None:
            lane.multiplexed = self.multiplexes[lane.host] = multiplexed
            lane.retired |= not multiplexed
            self.found_out.append(lane)

    def leave(self, transfer: Transfer, now: float) -> None:
        """After its handle has let go of the lane."""
        lane: Lane = transfer.lane
        lane.requests -= 1
        lane.unanswered -= not transfer.flowing
        lane.retired |= not transfer.finished and now > lane.heard_at + _SILENT
        if lane.retired and not lane.requests:
            self._lanes[lane.host].remove(lane)
            lane.share.close()

    def close(self) -> None:
        for lanes in self._lanes.values():
            for lane in lanes:
                lane.share.close()
        self._lanes.clear()


def _has_room(lane: Lane, now: float) -> bool:
    stalled = lane.requests and now > lane.heard_at + _SILENT
    return lane.requests < _WIDTH and not (lane.retired or stalled)
