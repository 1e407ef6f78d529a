"""Run thousands of LLM streams at once over flaky connections, and finish every one correctly."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import ConfigError, StreamError, StreamkitError

if TYPE_CHECKING:
    from .agents import Agent, Chat, ToolContext, ToolRunner, tool
    from .attempts import resumable
    from .chunks import (
        Approval,
        Chunk,
        Citation,
        Diff,
        Done,
        Error,
        Reasoning,
        Rewind,
        Text,
        ToolCallDelta,
        ToolCallReady,
        ToolCallStart,
        ToolProgress,
        ToolResult,
        Usage,
    )
    from .messages import Message, ToolCall, ToolStatus
    from .policies import Limits, Retry, Timeouts
    from .providers import Client, SSEClient
    from .queue import Budget, Result, Stream, StreamQueue, Update, open_stream
    from .routes import Attempt
    from .source import Source
    from .state import StreamState
    from .status import Status
else:
    # Lazy, so that the command and the pytest plugin start quickly. Lower layers are searched first.
    _HOMES = (
        "chunks",
        "messages",
        "status",
        "state",
        "policies",
        "source",
        "routes",
        "attempts",
        "queue",
        "providers",
        "agents",
    )

    def __getattr__(name):
        for home in _HOMES if name in __all__ else ():
            if value := vars(import_module(f".{home}", __name__)).get(name):
                return globals().setdefault(name, value)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return [*globals(), *__all__]


__all__ = [
    "Agent",
    "Approval",
    "Attempt",
    "Budget",
    "Chat",
    "Chunk",
    "Citation",
    "Client",
    "ConfigError",
    "Diff",
    "Done",
    "Error",
    "Limits",
    "Message",
    "Reasoning",
    "Result",
    "Retry",
    "Rewind",
    "SSEClient",
    "Source",
    "Status",
    "Stream",
    "StreamError",
    "StreamQueue",
    "StreamState",
    "StreamkitError",
    "Text",
    "Timeouts",
    "ToolCall",
    "ToolCallDelta",
    "ToolCallReady",
    "ToolCallStart",
    "ToolContext",
    "ToolProgress",
    "ToolResult",
    "ToolRunner",
    "ToolStatus",
    "Update",
    "Usage",
    "open_stream",
    "resumable",
    "tool",
]
