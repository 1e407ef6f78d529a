"""Which of a set of sockets are ready, without waiting."""

import select
import selectors
import sys

READ, WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE


class PortablePoller:
    def __init__(self) -> None:
        self.watched: dict[int, int] = {}
        self._selector = selectors.DefaultSelector()
        self.descriptor: int | None = self._selector.fileno() if hasattr(self._selector, "fileno") else None
        """Readable while any socket is ready. Windows has no such thing."""

    def add(self, fd: int, events: int) -> None:
        self._selector.register(fd, events)
        self.watched[fd] = events

    def remove(self, fd: int) -> None:
        del self.watched[fd]
        self._selector.unregister(fd)

    def ready(self) -> list[tuple[int, int]]:
        """Pairs that begin with a descriptor."""
        return [(key.fd, events) for key, events in self._selector.select(0)] if self.watched else []

    def close(self) -> None:
        self._selector.close()


if sys.platform == "linux":

    class Poller:
        """epoll itself: the loop in `selectors` costs as much as the system call that reads a socket."""

        def __init__(self) -> None:
            self.watched: dict[int, int] = {}
            self._epoll = select.epoll()
            self.descriptor: int | None = self._epoll.fileno()

        def add(self, fd: int, events: int) -> None:
            self._epoll.register(
                fd, (events & READ and select.EPOLLIN) | (events & WRITE and select.EPOLLOUT)
            )
            self.watched[fd] = events

        def remove(self, fd: int) -> None:
            del self.watched[fd]
            self._epoll.unregister(fd)

        def ready(self) -> list[tuple[int, int]]:
            return self._epoll.poll(0, len(self.watched) or 1)

        def close(self) -> None:
            self._epoll.close()

else:
    Poller = PortablePoller
