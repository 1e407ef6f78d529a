"""The replies that are being sent, and the queue of those that wait for their turn.

A reply is open from its request until it ends or its client leaves. An open reply is running or, while
`max_running` others are, queued. A background response runs by its own clock, so it is neither.
"""

import math
from collections import OrderedDict

from .pacer import Pacer
from .playback import Playback
from .records import Statistics


class Stage:
    def __init__(self, max_running: int | None, counts: Statistics) -> None:
        self.pacer = Pacer()
        self.open: set[Playback] = set()
        self.queued: OrderedDict[Playback, None] = OrderedDict()
        self._free_places = max_running or math.inf
        self._counts = counts

    def play(self, playback: Playback, headers: dict[str, str]) -> None:
        self.open.add(playback)
        self._counts.peak_streams = max(self._counts.peak_streams, len(self.open))
        if not playback.script.in_background:
            if self._free_places:
                self._free_places -= 1
            else:
                playback.queued = True
                self.queued[playback] = None
        playback.start(headers)

    def ended(self, playback: Playback) -> None:
        self.open.remove(playback)
        if playback.script.in_background:
            return  # its tokens were counted once, when it started, however often it is replayed
        self._counts.tokens_generated += playback.record.tokens_sent
        if playback.queued:
            del self.queued[playback]
        elif self.queued:
            next_up, _ = self.queued.popitem(last=False)
            next_up.leave_queue()
        else:
            self._free_places += 1

    def tokens_of_open_replies(self) -> int:
        return sum(each.record.tokens_sent for each in self.open if not each.script.in_background)
