"""A reply on its way from the relay's thread to a reader in any other, whether that blocks or awaits."""

import asyncio
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import anyio

from ..runtime.loop import POLL
from .call import Caller, Headers

_UNREAD_BYTES = 2**18  # at which the reader counts as behind


class Inbox:
    """The relay's thread puts, and one reader takes. `soon` runs a function in the relay's thread."""

    def __init__(self, soon: Callable[[Callable[[], object]], None]) -> None:
        self.head: tuple[int, Headers] | None = None
        self._soon = soon
        self._lock = threading.Lock()
        self._parts: list[bytes] = []
        self._size = 0
        self._is_whole: bool | None = None  # None until it has ended
        self._wake: Callable[[], object] | None = None
        self._caller: Caller | None = None
        self._has_left = False

    # In the relay's thread.

    def caller(self) -> Caller:
        self._caller = _Sender(self)
        if self._has_left:
            self._caller.scope.cancel()
        return self._caller

    def put(self, data: bytes) -> bool:
        """Says whether the reader is behind."""
        with self._lock:
            self._parts.append(data)
            self._size += len(data)
            self._notify()
            return self._size > _UNREAD_BYTES

    def close(self, *, whole: bool) -> None:
        with self._lock:
            if self._is_whole is None:
                self._is_whole, self._caller = whole, None
                self._notify()

    def _notify(self) -> None:
        wake, self._wake = self._wake, None
        if wake:
            with suppress(RuntimeError):  # the reader's event loop has closed
                wake()

    def _leave(self) -> None:
        self._has_left = True
        if self._caller:
            self._caller.scope.cancel()

    # In the reader's.

    def leave(self) -> None:
        if self._is_whole is None:
            self._soon(self._leave)

    def take(self) -> bytes | None:
        """After a wait: the next bytes, or None at the end. It raises `EOFError` if the reply broke off."""
        with self._lock:
            if not self._parts:
                if not self._is_whole:
                    raise EOFError
                return None
            data, self._parts, self._size = b"".join(self._parts), [], 0
            caller = self._caller
        if caller and len(data) > _UNREAD_BYTES:
            self._soon(caller.catch_up)
        return data

    def _must_wait(self, wake: Callable[[], object]) -> bool:
        with self._lock:
            self._wake = None if self._parts or self._is_whole is not None else wake
            return self._wake is not None

    def wait(self, seconds: float | None) -> None:
        """Until there is something to take. It raises `TimeoutError`."""
        arrived = threading.Lock()
        arrived.acquire()
        if not self._must_wait(arrived.release):
            return
        waited = 0.0
        while not arrived.acquire(timeout=POLL):
            waited += POLL
            if seconds is not None and waited >= seconds:
                raise TimeoutError

    async def wait_async(self, seconds: float | None) -> None:
        if self._parts:
            await anyio.lowlevel.checkpoint_if_cancelled()
            return
        arrived = anyio.Event()
        if self._must_wait(partial(_from_any_thread(), arrived.set)):
            with anyio.fail_after(seconds):
                await arrived.wait()


def _from_any_thread() -> Callable[[Callable[[], object]], object]:
    """Has this event loop call a function. anyio's own way would make the relay's thread wait for it."""
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        return asyncio.get_running_loop().call_soon_threadsafe
    run_soon: Callable[[Callable[[], object]], object] = (
        sys.modules["trio"].lowlevel.current_trio_token().run_sync_soon
    )
    return run_soon


class _Sender(Caller):
    __slots__ = ("_inbox",)

    def __init__(self, inbox: Inbox) -> None:
        super().__init__()
        self._inbox = inbox

    def begin(self, status: int, headers: Headers, length: int | None = None) -> None:
        self._inbox.head = status, headers if length is None else [*headers, ("content-length", str(length))]

    def write(self, data: bytes) -> None:
        self.spoke = True
        self.behind = self._inbox.put(data)

    def end(self) -> None:
        self._inbox.close(whole=True)

    def abort(self) -> None:
        self._inbox.close(whole=False)
