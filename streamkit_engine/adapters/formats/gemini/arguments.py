"""A function call's arguments, which Gemini streams as values at JSON paths."""

import re
from typing import Any

from ...values import pack, unpack

_PATH_STEP = re.compile(r"""\.([^.\[]+)|\[(\d+)\]|\['([^']*)'\]|\["([^"]*)"\]""")


def place(args: dict[str, Any], fragment: dict[str, Any]) -> None:
    """Put one of the `partialArgs` where its JSON path says. A string that may grow is a bytearray."""
    path = [int(step[1]) if step[1] else "".join(step) for step in _PATH_STEP.findall(fragment["jsonPath"])]
    holder: Any = args
    for step, following in zip(path, [*path[1:], None], strict=True):
        if isinstance(holder, dict):
            holder.setdefault(step, None)
        elif step == len(holder):
            holder.append(None)
        if following is not None:
            if holder[step] is None:
                holder[step] = [] if isinstance(following, int) else {}
            holder = holder[step]
        elif "stringValue" in fragment:
            if not isinstance(holder[step], bytearray):
                holder[step] = bytearray(pack(holder[step] or ""))
            holder[step] += pack(fragment["stringValue"])
        elif (value := fragment.get("numberValue", fragment.get("boolValue"))) is not None:
            holder[step] = int(value) if isinstance(value, float) and value.is_integer() else value


def settled(value: Any) -> Any:
    """A copy, with strings in place of bytearrays."""
    if isinstance(value, dict):
        return {key: settled(item) for key, item in value.items()}
    if isinstance(value, list):
        return [settled(item) for item in value]
    return unpack(value) if isinstance(value, bytearray) else value
