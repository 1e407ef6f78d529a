"""The tokens that a user's `api_key` function gives.

- The function is called by one request at a time, and off the event loop unless it is async. All who ask
  meanwhile share the outcome, whether that is a token or a failure.
- A token is used until it is a minute old, or has been refused. However many requests it was refused for, it
  is replaced once.
"""

import inspect
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import anyio

from ..adapters.failures import classify
from ..chunks import Error
from ..errors import AuthFailed, ConfigError, ConnectFailed, StreamError
from ..runtime.tasks import Signal

Key = str | Callable[[], str | Awaitable[str]]

_KEPT_FOR = 60.0  # seconds; libraries that cache tokens renew them some minutes before they expire
_REMEMBERED = 64  # tokens, since a long reply's error may quote one that has since been replaced


@dataclass(slots=True, eq=False, repr=False)
class Token:
    value: str
    given_at: float
    refused: bool = False


class Tokens:
    """Of one function. The members of a pool that have the same function share one."""

    def __init__(self, function: Callable[[], str | Awaitable[str]]) -> None:
        self.recent: deque[str] = deque(maxlen=_REMEMBERED)
        """To keep out of errors."""
        self._function = function
        self._token: Token | None = None
        self._asking = False
        self._answered = Signal()
        self._failure: Error | None = None

    async def get(self) -> Token:
        """Raises a `StreamError` if the function fails."""
        while self._asking:
            await self._answered.wait()
            if self._failure:
                raise self._failure.exception()
        token = self._token
        # Each run of trio has a clock of its own, so a token may seem to come from the future.
        if token and not token.refused and 0 <= anyio.current_time() - token.given_at < _KEPT_FOR:
            return token
        self._asking, self._failure = True, None
        try:
            self._token = Token(await self._ask(), anyio.current_time())
            return self._token
        except StreamError as failure:
            self._failure = Error.of(failure)
            raise
        finally:
            self._asking = False
            self._answered.notify()

    async def _ask(self) -> str:
        try:
            given = await self._call()
        except Exception as error:
            known = classify(error)
            kind = ConnectFailed if known and known.retryable else AuthFailed
            raise kind(f"the api_key function raised {type(error).__name__}: {error}") from None
        value = given.strip() if isinstance(given, str) else ""
        if not (value and value.isascii() and value.isprintable()):
            raise AuthFailed(
                f"the api_key function must return one line of ASCII text; this {type(given).__name__} is not"
            )
        if value not in self.recent:
            self.recent.append(value)
        return value

    async def _call(self) -> object:
        if inspect.iscoroutinefunction(self._function):
            return await self._function()
        # With a limiter of its own, it need not wait for a thread behind tools and files.
        [given] = await anyio.to_thread.run_sync(
            lambda: [self._function()],  # in a list, since trio refuses a bare coroutine from a thread
            abandon_on_cancel=True,
            limiter=anyio.CapacityLimiter(1),
        )
        return await given if inspect.isawaitable(given) else given


def as_tokens(key: Key | Tokens) -> str | Tokens:
    if isinstance(key, str | Tokens):
        return key
    if not callable(key):
        raise ConfigError(f"api_key is a string or a function that returns one, not {type(key).__name__}")
    return Tokens(key)


def with_shared_tokens(api_key: Any) -> Any:
    """A key or a list of keys, in which each function has become its one `Tokens`."""
    if not isinstance(api_key, list | tuple):
        return Tokens(api_key) if callable(api_key) else api_key
    shared = {id(key): with_shared_tokens(key) for key in api_key}
    return [shared[id(key)] for key in api_key]
