"""What became of each call, kept in its sink's memo.

A call is its provider's id, its name and its arguments together. Some providers number calls from
`call_0` in every reply, so an id alone would give one call another's result.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from ..chunks import ToolResult
from ..messages import UNKNOWN_OUTCOME, ToolCall

NOT_RUN = "The turn ended first, so the tool was not run."
STARTED = {"started": True}
"""The intent to run, stored before the tool is called and replaced by its result."""


def digest(*parts: Any) -> str:
    return hashlib.blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=16).hexdigest()


def key_of(call: ToolCall) -> str:
    return f"call:{digest(call.id, call.name, call.args, call.raw_args)}"


def entry_of(result: ToolResult) -> dict[str, Any]:
    return {"id": result.id, "result": result.result, "error": result.error, "elapsed": result.elapsed}


def stored_result(memo: Mapping[str, Any], key: str) -> ToolResult | None:
    entry = memo.get(key, STARTED)
    return None if entry == STARTED else ToolResult(**entry)


def unknown_outcome(cause: str) -> str:
    return f"{UNKNOWN_OUTCOME}: {cause}, so it may or may not have taken effect."


def interruption(memo: Mapping[str, Any], key: str) -> str:
    """The error for a call that was stopped before it had a result."""
    return unknown_outcome("the tool was interrupted") if key in memo else NOT_RUN
