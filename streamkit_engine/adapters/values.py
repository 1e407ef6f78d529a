"""What every decoder needs for its events and for text that may hold half a surrogate pair."""

import msgspec

from ..chunks import Chunk, Reasoning, Text, ToolCallDelta
from ..runtime.json import encodable

KEEP_ALIVES = ("ping", "keepalive", "keep-alive", "heartbeat")


class Wire(msgspec.Struct, gc=False):
    """The base of event shapes, which name only the fields that are read."""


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
