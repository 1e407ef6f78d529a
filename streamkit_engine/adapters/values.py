"""What every decoder needs for its events and for text that may hold half a surrogate pair."""

import json
import re
from functools import cache
from typing import Any

import msgspec
from msgspec import inspect

from ..chunks import Chunk, Reasoning, Text, ToolCallDelta
from ..runtime.json import encodable

KEEP_ALIVES = ("ping", "keepalive", "keep-alive", "keep_alive", "heartbeat")
_KEEP_ALIVE = re.compile(r"\s*(:.*|null|\W{,2}(p[io]ng|keep.?alive|heartbeat)\W{,2})\s*", re.IGNORECASE)
_QUOTE_LENGTH = 300
_NUMBER = (int, float)


class Wire(msgspec.Struct, gc=False):
    """The base of event shapes, which name only the fields that are read."""


def is_keep_alive(data: str) -> bool:
    """Whether an event's data is a keep-alive's word, or a comment that a proxy has wrapped."""
    return len(data) < _QUOTE_LENGTH and _KEEP_ALIVE.fullmatch(data) is not None


def quote(body: bytes | str) -> str:
    """The start of a body, for an error message."""
    start = body[:_QUOTE_LENGTH]
    text = start if isinstance(start, str) else start.decode(errors="replace")
    return repr(text + ("…" if len(body) > _QUOTE_LENGTH else ""))


def tokens(usage: Any, *path: str) -> int:
    """The count at `path` in a usage object, or 0."""
    for key in path:
        if type(usage) is not dict:
            return 0
        usage = usage.get(key)
    return int(usage) if isinstance(usage, _NUMBER) and 0 < usage < 2**53 else 0


def as_text(value: Any) -> str:
    """Some servers send a token that happens to be JSON, such as `7` or `true`, without its quotes."""
    if isinstance(value, str):
        return value
    if isinstance(value, _NUMBER):
        return json.dumps(value)
    raise TypeError(f"expected text, got {type(value).__name__}")


_type_info = cache(inspect.type_info)


def convert_loosely(value: Any, shape: Any) -> Any:
    """Read `value` into a struct, taking `7` for `"7"` and `"7"` for `7` where that is what it needs."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError:
        return msgspec.convert(_with_text(value, _type_info(shape)), shape, strict=False)


def _with_text(value: Any, expected: inspect.Type) -> Any:
    for kind in expected.types if isinstance(expected, inspect.UnionType) else (expected,):
        if isinstance(kind, inspect.StructType) and isinstance(value, dict):
            given = (field for field in kind.fields if field.encode_name in value)
            return {field.encode_name: _with_text(value[field.encode_name], field.type) for field in given}
        if isinstance(kind, inspect.ListType) and isinstance(value, list):
            return [_with_text(item, kind.item_type) for item in value]
        if isinstance(kind, inspect.StrType) and isinstance(value, _NUMBER):
            return as_text(value)
    return value


def pack(text: str) -> bytes:
    """For keeping deltas in a bytearray, at a fraction of the memory of a list of strings."""
    return text.encode("utf-8", "surrogatepass")


def unpack(kept: bytearray) -> str:
    return kept.decode("utf-8", "surrogatepass")


class Mender:
    """Makes chunks encodable, holding back half a surrogate pair until the next delta."""

    __slots__ = ("held",)

    def __init__(self) -> None:
        self.held: dict[tuple[type, str], Text | Reasoning | ToolCallDelta] = {}

    def mend(self, chunks: list[Chunk]) -> list[Chunk]:
        mended: list[Chunk] = []
        for chunk in chunks:
            if not isinstance(chunk, (Text, Reasoning, ToolCallDelta)):
                mended += map(encodable, self.held.values())
                self.held.clear()
                mended.append(encodable(chunk))
            elif not self.held and type(chunk) is Text and chunk.delta.isascii():
                mended.append(chunk)
            else:
                key = (type(chunk), getattr(chunk, "id", ""))
                delta = self.held.pop(key).delta + chunk.delta if key in self.held else chunk.delta
                if "\ud800" <= delta[-1:] <= "\udbff":
                    self.held[key] = msgspec.structs.replace(chunk, delta=delta[-1])
                    delta = delta[:-1]
                if delta:
                    mended.append(encodable(msgspec.structs.replace(chunk, delta=delta)))
        return mended
