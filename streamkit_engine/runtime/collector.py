"""Keep Python's garbage collector from pausing a crowd of streams.

Each tick makes a list for every stream. Collections that happen to meet those take them for
long-lived, and soon set off a full one, which stops 10,000 streams for most of a second.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_HEADROOM = 50_000  # objects: above what the lists and timers of 10,000 streams swing by


@contextmanager
def fewer_collections() -> Iterator[None]:
    """It adds and subtracts, so that blocks may overlap in any order."""
    if young := gc.get_threshold()[0]:  # 0: the program has turned collection off
        gc.set_threshold(young + _HEADROOM)
    try:
        yield
    finally:
        if young and (lowered := gc.get_threshold()[0] - _HEADROOM) > 0:
            gc.set_threshold(lowered)
