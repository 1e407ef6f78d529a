"""JSON values from the wire or from an SDK, made plain and always encodable."""

import json
from functools import partial
from typing import Any, NoReturn

import msgspec

from ..chunks import Chunk, Reasoning, Text, ToolCallDelta

KEEP_ALIVES = ("ping", "keepalive", "keep-alive", "heartbeat")


class Wire(msgspec.Struct, gc=False):
    """The base of event shapes, which name only the fields that are read."""


def loads(text: bytes | bytearray | str) -> Any:
    """Parse JSON. Unlike msgspec alone, this lets half a surrogate pair through."""
    try:
        return msgspec.json.decode(text)
    except ValueError:
        text = text if isinstance(text, str) else text.decode(errors="replace")
        return json.loads(text, parse_constant=_refuse)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def dumps(value: Any) -> str:
    return msgspec.json.encode(encodable(user_data(value))).decode()


def plain(value: Any) -> Any:
    """A copy made of dicts, lists and scalars, with an SDK's fields under their wire names."""
    return msgspec.to_builtins(value, enc_hook=_fields_of)


def user_data(value: Any) -> Any:
    """Like `plain`, for a user's value, whose defaults count as much as the fields that were set."""
    return msgspec.to_builtins(value, enc_hook=partial(_fields_of, only_set=False))


def _fields_of(value: Any, *, only_set: bool = True) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=True, exclude_unset=only_set, warnings=False)
    if isinstance(value, BaseException):
        return {"name": type(value).__name__, "message": str(value)}
    if hasattr(value, "__dict__"):
        return {name: field for name, field in vars(value).items() if not name.startswith("_")}
    raise TypeError(f"{type(value).__name__} has no JSON form")


def pack(text: str) -> bytes:
    """For keeping deltas in a bytearray, at a fraction of the memory of a list of strings."""
    return text.encode("utf-8", "surrogatepass")


def unpack(kept: bytearray) -> str:
    return kept.decode("utf-8", "surrogatepass")


def encodable(value: Any) -> Any:
    """`value` with surrogate pairs joined, and U+FFFD for each orphan."""
    if isinstance(value, str):
        return (
            value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        )
    if isinstance(value, dict):
        return {encodable(key): encodable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [encodable(item) for item in value]
    if isinstance(value, msgspec.Struct):
        return type(value)(**encodable(msgspec.structs.asdict(value)))
    return value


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
