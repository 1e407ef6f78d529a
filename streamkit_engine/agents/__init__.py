"""Tools that run once, agents as sources, and chat. Each layer is usable without those above it."""

from .agent import Agent
from .chat import Chat
from .mcp_server import MCPServer
from .runner import ToolRunner
from .tools import Tool, ToolContext, tool

__all__ = ["Agent", "Chat", "MCPServer", "Tool", "ToolContext", "ToolRunner", "tool"]
