"""An asyncio loop that jumps to its next timer instead of waiting."""

import asyncio
import selectors


class JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        ready = super().select(None if timeout is None else 0)
        if not ready:
            self.now += timeout and timeout + 1e-9
        return ready


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.jumping = JumpingSelector()
        super().__init__(self.jumping)

    def time(self):
        return self.jumping.now


ASYNCIO = "asyncio", {"loop_factory": VirtualLoop}
