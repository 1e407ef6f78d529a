"""A simulated LLM provider on a real loopback socket, for tests and benchmarks."""

from typing import TYPE_CHECKING

from ..runtime.lazy import lazy_names

if TYPE_CHECKING:
    from .conversation import Reply, Request, ToolCall
    from .faults import Fault, FaultKind
    from .records import RecordedRequest, Statistics
    from .simulator import Simulator
else:  # every pytest run on the machine imports this package, for its plugin
    __getattr__ = lazy_names(
        __name__,
        {
            "conversation": "Reply Request ToolCall",
            "faults": "Fault FaultKind",
            "records": "RecordedRequest Statistics",
            "simulator": "Simulator",
        },
    )

__all__ = ["Fault", "FaultKind", "RecordedRequest", "Reply", "Request", "Simulator", "Statistics", "ToolCall"]
