"""Run thousands of LLM streams at once over flaky connections, and finish every one correctly."""

from typing import TYPE_CHECKING

from .errors import ConfigError, StreamError, StreamkitError
from .runtime.lazy import lazy_names

if TYPE_CHECKING:
    from .agents import Agent, Chat, MCPServer, ToolContext, ToolRunner, tool
    from .batch import Batch, run_batch
    from .chunks import (
        Approval,
        Chunk,
        Citation,
        Diff,
        Done,
        Error,
        Logprob,
        Logprobs,
        Reasoning,
        Rewind,
        Text,
        ToolCallDelta,
        ToolCallReady,
        ToolCallStart,
        ToolProgress,
        ToolResult,
        TopLogprob,
        Usage,
    )
    from .messages import Message, ToolCall, ToolStatus
    from .policies import Limits, Retry, Timeouts
    from .providers import Client, SSEClient
    from .queue import AttemptRecord, Budget, Result, Stream, StreamQueue, Update, open_stream
    from .resume.attempt import Attempt
    from .resume.resumable import resumable
    from .resume.source import Source
    from .state import Status, StreamState
    from .sync import SyncClient
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "agents": "Agent Chat MCPServer ToolContext ToolRunner tool",
            "batch": "Batch run_batch",
            "chunks": "Approval Chunk Citation Diff Done Error Reasoning Rewind Text Usage "
            "Logprob Logprobs TopLogprob ToolCallDelta ToolCallReady ToolCallStart ToolProgress ToolResult",
            "messages": "Message ToolCall ToolStatus",
            "policies": "Limits Retry Timeouts",
            "providers": "Client SSEClient",
            "queue": "AttemptRecord Budget Result Stream StreamQueue Update open_stream",
            "resume.attempt": "Attempt",
            "resume.resumable": "resumable",
            "resume.source": "Source",
            "state": "Status StreamState",
            "sync": "SyncClient",
        },
    )

    def __dir__():
        return [*globals(), *__all__]


__all__ = [
    "Agent",
    "Approval",
    "Attempt",
    "AttemptRecord",
    "Batch",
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
    "Logprob",
    "Logprobs",
    "MCPServer",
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
    "SyncClient",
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
    "TopLogprob",
    "Update",
    "Usage",
    "open_stream",
    "resumable",
    "run_batch",
    "tool",
]
