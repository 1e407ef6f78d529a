"""Rows in, the job, rows out. It prints nothing, exits nothing and handles no signals."""

from typing import TYPE_CHECKING

from ..runtime.lazy import lazy_names

if TYPE_CHECKING:
    from .api import run_batch
    from .estimate import Estimate
    from .report import Progress, Totals
    from .results import Batch
else:  # the server and the other commands import only a file or two from here
    __getattr__ = lazy_names(
        __name__,
        {"api": "run_batch", "estimate": "Estimate", "report": "Progress Totals", "results": "Batch"},
    )

__all__ = ["Batch", "Estimate", "Progress", "Totals", "run_batch"]
