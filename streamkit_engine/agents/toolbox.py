"""The tools of an agent or a runner, with the settings that they share."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec

from ..errors import ConfigError
from .mcp_server import MCPServer
from .tools import Tool

Tools = Iterable[Callable[..., Any] | MCPServer]


@dataclass(frozen=True, slots=True)
class Toolbox:
    tools: Mapping[str, Tool[..., Any]]
    servers: tuple[MCPServer, ...]
    """Those that are still to be opened, and whose tools are not among `tools`."""
    concurrency: int
    timeout: float | None
    data: bytes | None = None
    """`ToolContext.data` as JSON, so that no call can change it for the next."""

    @classmethod
    def of(cls, given: Tools, concurrency: int, timeout: float | None) -> Self:
        if not isinstance(given, Iterable):
            raise ConfigError("tools must be a list of functions and MCP servers")
        if concurrency < 1:
            raise ConfigError(f"the tools' concurrency must be at least 1; got {concurrency}")
        if timeout is not None and not timeout > 0:
            raise ConfigError(f"the tools' timeout is in seconds, above 0, or None; got {timeout}")
        listed = list(given)
        functions = [each for each in listed if not isinstance(each, MCPServer)]
        tools = [each if isinstance(each, Tool) else Tool(each) for each in functions]
        servers = tuple(each for each in listed if isinstance(each, MCPServer))
        return cls(_by_name(tools, "rename one with tool(function, name=...)"), servers, concurrency, timeout)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        """The same, with its servers running and their tools among the others."""
        async with AsyncExitStack() as stack:
            tools = list(self.tools.values())
            for server in self.servers:
                tools += await stack.enter_async_context(server.connect())
            yield replace(self, tools=_by_name(tools, "give an MCP server a prefix"), servers=())

    def with_data(self, data: Any) -> Self:
        if data is None:
            return self
        try:
            return replace(self, data=msgspec.json.encode(data))
        except (TypeError, ValueError, RecursionError) as error:
            raise ConfigError(f"tool_data must be JSON data: {error}") from None

    def refuse_approvals(self, consequence: str) -> None:
        """For a user who has given no way to answer them."""
        if marked := marked_for_approval([*self.tools.values(), *self.servers]):
            raise ConfigError(f"{marked[0]} needs approval, so {consequence}")


def marked_for_approval(tools: Tools) -> list[str]:
    """The names of those whose calls, or some of them, would wait for a person."""
    return [each.name for each in tools if isinstance(each, Tool | MCPServer) and each.approval]


def _by_name(tools: list[Tool[..., Any]], remedy: str) -> dict[str, Tool[..., Any]]:
    named: dict[str, Tool[..., Any]] = {}
    for each in tools:
        if named.setdefault(each.name, each) is not each:
            raise ConfigError(f"two tools are named {each.name}; {remedy}")
    return named
