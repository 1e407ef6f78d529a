"""A simulated LLM provider on a real loopback socket, for tests and benchmarks."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .conversation import Reply, Request, ToolCall
    from .faults import Fault, FaultKind
    from .records import RecordedRequest, Statistics
    from .simulator import Simulator

__all__ = ["Fault", "FaultKind", "RecordedRequest", "Reply", "Request", "Simulator", "Statistics", "ToolCall"]

_HOMES = {
    "Fault": "faults",
    "FaultKind": "faults",
    "RecordedRequest": "records",
    "Reply": "conversation",
    "Request": "conversation",
    "Simulator": "simulator",
    "Statistics": "records",
    "ToolCall": "conversation",
}

if not TYPE_CHECKING:
    # Lazy, because every pytest run on the machine imports this package for its plugin.
    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
