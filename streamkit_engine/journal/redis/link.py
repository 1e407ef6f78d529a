"""The way to Redis: a checked URL, a few connections, and script calls that ride out an outage.

A call that got no answer is sent again, so every script must be safe to run twice.
"""

import asyncio
import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.resources import files
from logging import INFO, WARNING
from typing import Any
from urllib.parse import urlsplit

import anyio
import msgspec

from ...errors import ConfigError, JournalError
from ...runtime.log import log
from ..store import StoreFull


@contextmanager
def needs_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"Redis needs the package {error.name}: pip install 'streamkit-engine[workers]'"
        ) from None


with needs_extra():
    from redis import exceptions
    from redis.asyncio import ConnectionPool
    from redis.asyncio.connection import AbstractConnection

AT_ONCE = 250  # streams in one call, so that no call holds Redis up for long
_CONNECTIONS = 8
_TIMEOUT = 5.0
_PAUSE = 0.1
FAILURES = (exceptions.RedisError, OSError)
_PASSING = (
    exceptions.ConnectionError,  # also a server that is still loading its data
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.OutOfMemoryError,
    exceptions.MasterDownError,
    OSError,
)


class Script:
    """Lua files, each given as (package, name), that add functions to the table `ops`."""

    def __init__(self, *parts: tuple[str, str]) -> None:
        lua = [files(package).joinpath(name).read_text("utf-8") for package, name in parts]
        self.text = "\n".join([*lua, "return cmsgpack.pack(ops[ARGV[1]](cmsgpack.unpack(ARGV[2])) or false)"])
        self.digest = hashlib.sha1(self.text.encode(), usedforsecurity=False).hexdigest()


class Link:
    def __init__(self, url: str, max_wait: float) -> None:
        self.max_wait = max_wait
        self.max_wait_for_room = math.inf
        """A shorter limit, for while Redis is full."""
        self._factory = _connection_factory(url)
        settings = self._factory.connection_kwargs
        self.address = settings.get("path") or f"{settings.get('host')}:{settings.get('port', 6379)}"
        # Channels are not kept apart by database, as keys are.
        self.channel = f"streamkit:changes:{settings.get('db', 0)}"
        self._password = settings.get("password")
        self._idle: list[AbstractConnection] = []
        self._turns = asyncio.Semaphore(_CONNECTIONS)
        self._down = False

    def connection(self) -> AbstractConnection:
        """One of the caller's own. It connects when it is first used."""
        connection: AbstractConnection = self._factory.make_connection()  # type: ignore[no-untyped-call]
        return connection

    async def close(self) -> None:
        while self._idle:
            await hang_up(self._idle.pop())

    async def call(self, script: Script, op: str, *args: Any, patient: bool = True) -> Any:
        """Arguments may not hold None or bytes, which Lua's unpacker cannot take."""
        if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
            raise ConfigError("the Redis store and its workers run on asyncio only, not on trio")
        try:
            packed = b"".join(map(msgspec.msgpack.encode, args or [0]))
        except UnicodeEncodeError:
            raise ConfigError("a stream's id must be valid Unicode") from None
        began = anyio.current_time()
        while True:
            try:
                reply = await self._send(script, op, packed)
            except FAILURES as error:
                full = isinstance(error, exceptions.OutOfMemoryError)
                max_wait = min(self.max_wait, self.max_wait_for_room) if full else self.max_wait
                if not (patient and _will_pass(error)) or anyio.current_time() - began >= max_wait:
                    raise self._explain(error) from None
                if not self._down:
                    self._down = True
                    event = "redis.full" if full else "redis.down"
                    log(WARNING, event, address=self.address, error=type(error).__name__)
                await anyio.sleep(_PAUSE)
            else:
                if self._down:
                    self._down = False
                    log(INFO, "redis.up", address=self.address)
                return msgspec.msgpack.decode(reply)

    async def call_for_each(self, script: Script, op: str, members: Sequence[Any], *more: Any) -> list[Any]:
        """For an op that takes a list and gives one result for each member."""
        results = []
        for start in range(0, len(members), AT_ONCE):
            results += await self.call(script, op, members[start : start + AT_ONCE], *more)
        return results

    async def _send(self, script: Script, op: str, packed: bytes) -> Any:
        async with self._turns:
            connection = self._idle.pop() if self._idle else self.connection()
            try:
                try:
                    reply = await ask(connection, "EVALSHA", script.digest, 0, op, packed, self.channel)
                except exceptions.NoScriptError:
                    reply = await ask(connection, "EVAL", script.text, 0, op, packed, self.channel)
            except BaseException:  # its reply may still come, and must not be taken for the next one's
                await hang_up(connection)
                raise
            self._idle.append(connection)
            return reply

    def _explain(self, error: Exception) -> JournalError:
        if isinstance(error, exceptions.OutOfMemoryError):
            return StoreFull(
                f"Redis at {self.address} is full. Raise its maxmemory, or shorten the workers' --retention"
            )
        text = str(error) or type(error).__name__
        text = text.replace(self._password, "***") if self._password else text
        return JournalError(f"Redis at {self.address}: {text}")


async def ask(connection: AbstractConnection, *command: Any) -> Any:
    async with asyncio.timeout(_TIMEOUT):  # redis-py's own costs a task for each command
        await connection.send_command(*command)
        return await connection.read_response()


async def hang_up(connection: AbstractConnection) -> None:
    with anyio.CancelScope(shield=True), suppress(*FAILURES):
        await connection.disconnect(nowait=True)


def _will_pass(error: Exception) -> bool:
    if isinstance(error, exceptions.AuthenticationError):
        return False
    return isinstance(error, _PASSING) or str(error).startswith(("BUSY ", "MISCONF ", "NOREPLICAS "))


def _connection_factory(url: str) -> ConnectionPool:
    """No error quotes the URL: in a malformed one, any part may be the password."""
    try:
        parts = urlsplit(url)
        database = parts.scheme == "unix" or re.fullmatch(r"/?\d*", parts.path)
        if database and not parts.fragment and "@" not in parts.query:
            pool = ConnectionPool.from_url(url, protocol=2, socket_timeout=None)
            pool.make_connection()  # type: ignore[no-untyped-call]  # refuses unknown options
            return pool
    except (ValueError, TypeError, exceptions.RedisError):
        pass
    raise ConfigError(
        "the Redis URL is not valid: write redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE], rediss://... "
        "or unix://PATH, with only redis-py's options after a ?, and percent-encode / ? # in a password"
    )
