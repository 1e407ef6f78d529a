"""A thread for each call of a sync tool.

Python cannot stop a thread, and waits for anyio's pooled ones when it exits. So these are daemon threads
outside any pool: one that hangs keeps no process alive, and uses up no thread that the journal needs.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from typing import Any

import anyio
import anyio.from_thread
from anyio.lowlevel import EventLoopToken


def start_thread(
    function: Callable[[], Any], loop: EventLoopToken, on_return: Callable[[Any, BaseException | None], None]
) -> None:
    """Call `on_return` on the event loop with the function's value or error, if the loop still runs."""

    def call() -> None:
        value, error = None, None
        try:
            value = function()
        except BaseException as raised:
            error = raised
        with suppress(anyio.RunFinishedError):
            anyio.from_thread.run_sync(on_return, value, error, token=loop)

    threading.Thread(target=copy_context().run, args=[call], name="streamkit tool", daemon=True).start()
