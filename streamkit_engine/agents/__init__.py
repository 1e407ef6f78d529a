"""Tools that run once, agents as sources, and chat. Each layer is usable without those above it."""

from .agent import Agent
from .chat import Chat
from .runner import ToolRunner
from .tools import Tool, ToolContext, tool

__all__ = ["Agent", "Chat", "Tool", "ToolContext", "ToolRunner", "tool"]
