"""Which replies are read token by token, and which in batches.

A read for each token gives its exact time, but costs several times what a batched read does. A batched
token is up to two ticks late, except for the first. So in a crowd only a sample is read closely, and the
rest in batches, as long as the replies last long enough for two ticks to be under 5% of one.
"""

from typing import NamedTuple

from ..providers import Client
from ..runtime.tasks import TICK
from .stopwatch import Stopwatch
from .workload import Request

CROWD = 256
SAMPLE = 64
_LONG_REPLY = 2 * TICK / 0.05  # seconds
_LIKELY_LONG = 100  # tokens


class Readers(NamedTuple):
    """Two clients of one endpoint, which share their limits."""

    close: Client
    batched: Client | None = None

    def choose(self, request: Request, watch: Stopwatch) -> Client:
        if not self.batched or watch.running < CROWD or watch.running_closely < SAMPLE:
            return self.close
        if watch.usual_reply is None:
            is_long = (request.params.get("max_tokens") or _LIKELY_LONG) >= _LIKELY_LONG
        else:
            is_long = watch.usual_reply >= _LONG_REPLY
        return self.batched if is_long else self.close
