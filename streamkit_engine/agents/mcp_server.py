"""An MCP server's tools as ours. Nothing here imports `mcp`; the connection, in mcp_link.py, does."""

import os
import re
import shlex
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase
from functools import partial
from logging import WARNING
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ..errors import ConfigError
from ..runtime.log import log
from . import outcomes
from .schemas import Schema
from .tools import Tool, ToolContext, check_timeout, declaration

if TYPE_CHECKING:
    import mcp.types

    from .mcp_link import Link

Names = bool | Iterable[str]
_LONGEST_NAME = 64


class MCPServer:
    """The tools of an MCP server, to list among an agent's. `async with agent:` connects to it.

    It needs the `mcp` extra. `only`, `approval` and `idempotent` take the server's own names for its tools,
    with `*` as a wildcard, or True for all. What the server says of its tools' safety is ignored.

    Args:
        server: An http(s) URL, or a command that serves on its standard input and output. A command is a
            list of words, or a string that is split as a shell would.
        env: Variables for a command. Besides these it gets only PATH, HOME and the like, and so no keys.
        cwd: The folder to run a command in.
        headers: Sent with every request to a URL, such as `Authorization`.
        only: The tools that the model is offered.
        approval: The tools whose calls wait for a person's yes.
        idempotent: The tools that may be called again when a call's outcome is unknown.
        prefix: Put before each name, to tell the tools of two servers apart.
        timeout: Seconds for each call, instead of the agent's.
        start_timeout: Seconds for the server to start and list its tools.
    """

    def __init__(
        self,
        server: str | Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        only: Names = True,
        approval: Names = False,
        idempotent: Names = False,
        prefix: str = "",
        timeout: float | None = None,
        start_timeout: float = 60,
    ) -> None:
        check_timeout(timeout)
        check_timeout(start_timeout)
        self._target: str | list[str]
        if isinstance(server, str) and re.match(r"\w+://", server):
            self._target, shown = server, _origin(server)
            if env or cwd:
                raise ConfigError(f"{shown} is a URL, and only a command takes variables or a folder")
        else:
            self._target = _command(server)
            shown = os.path.basename(self._target[0])
            if headers:
                raise ConfigError(f"{shown} is a command, and only a URL takes headers or a token")
        self.name = f"the MCP server {shown}"
        """What errors call it. The rest of its URL or command may hold a secret."""
        self.approval = _patterns(approval)
        """The names, or patterns, of the tools that need approval."""
        self._only, self._idempotent = _patterns(only), _patterns(idempotent)
        self._env, self._headers = dict(env or {}), dict(headers or {})
        self._cwd = os.fspath(cwd) if cwd else None
        self._prefix, self._timeout, self._start_timeout = prefix, timeout, start_timeout

    def __repr__(self) -> str:
        return f"<{self.name}>"

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[list[Tool[..., Any]]]:
        """Start the server or connect to it, and give its tools, which work until the block ends.

        An agent does this itself. Use it to share one server between agents.
        """
        try:
            from .mcp_link import Link, Transport, over_http, over_stdio
        except ImportError as error:
            raise ConfigError(
                f"MCP servers need an extra: pip install 'streamkit-engine[mcp]' ({error})"
            ) from None
        target = self._target
        transport: Transport = (
            partial(over_http, target, self._headers)
            if isinstance(target, str)
            else partial(over_stdio, target, self._env, self._cwd)
        )
        async with Link(self.name, transport, self._start_timeout) as link:
            yield self._tools(link)

    def _tools(self, link: "Link") -> list[Tool[..., Any]]:
        # In a fixed order: their declarations are part of a request's identity.
        listed = {each.name: each for each in sorted(link.listed, key=lambda each: each.name)}
        if not listed:
            raise ConfigError(f"{self.name} has no tools")
        for pattern in (*self._only, *self.approval, *self._idempotent):
            if not any(fnmatchcase(name, pattern) for name in listed):  # a typo must not drop an approval
                raise ConfigError(f"{self.name} has no tool {pattern!r}; it has {', '.join(listed)}")
        return [
            _ServerTool(
                link,
                described,
                _portable(self._prefix + name),
                approval=_matches(name, self.approval),
                idempotent=_matches(name, self._idempotent),
                timeout=self._timeout,
            )
            for name, described in listed.items()
            if _matches(name, self._only)
        ]


class _ServerTool(Tool[..., Any]):
    """It has no function of the user's to read a signature from."""

    def __init__(
        self,
        link: "Link",
        described: "mcp.types.Tool",
        name: str,
        *,
        approval: bool,
        idempotent: bool,
        timeout: float | None,
    ) -> None:
        self._call = partial(link.call, described.name, repeatable=idempotent)
        self.function = lambda **arguments: self._call(arguments, None)
        self.name, self.is_async = name, True
        self.approval, self.idempotent, self.timeout = approval, idempotent, timeout
        self.schema = declaration(name, described.description or described.title, described.input_schema)
        try:
            self._validator = Schema(described.input_schema, f"the schema of {name}")
        except ConfigError:  # the server checks its arguments too, and its other tools must still work
            log(WARNING, "mcp.schema_unchecked", tool=name)
            self._validator = Schema({}, name)

    def check(self, args: Any) -> dict[str, Any]:
        if not isinstance(args, dict):
            raise ValueError("they must be an object")
        self._validator.check(args)
        return args

    def bind(self, arguments: dict[str, Any], context: ToolContext) -> Callable[[], Any]:
        return partial(self._call, arguments, context.progress)


def _origin(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ConfigError("an MCP server's URL must begin with http:// or https:// and a host")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def _command(given: str | Sequence[str | os.PathLike[str]]) -> list[str]:
    if isinstance(given, str):
        try:
            given = shlex.split(given.replace("\\", "\\\\") if os.name == "nt" else given)
        except ValueError as error:
            raise ConfigError(f"an MCP server's command cannot be split into words: {error}") from None
    if not (isinstance(given, Sequence) and given):
        raise ConfigError("an MCP server is a URL or a command")
    words = [os.fspath(word) for word in given]
    if re.match(r"\w+=", words[0]):
        raise ConfigError("an MCP server's command cannot set variables; use env=, or --mcp-env")
    return words


def _patterns(names: Names) -> tuple[str, ...]:
    if isinstance(names, bool):
        return ("*",) if names else ()
    return (names,) if isinstance(names, str) else tuple(names)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _portable(name: str) -> str:
    """MCP allows names that providers refuse: with dots, a digit first, or too long."""
    allowed = re.sub(r"^(?![A-Za-z_])|[^A-Za-z0-9_-]", "_", name)
    if len(allowed) <= _LONGEST_NAME:
        return allowed
    return f"{allowed[: _LONGEST_NAME - 9]}_{outcomes.digest(name)[:8]}"
