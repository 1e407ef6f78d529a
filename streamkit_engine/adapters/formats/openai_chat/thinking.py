"""A reply's thinking, kept under the fields that it came in, since many servers need it back."""

from typing import Any

from ....chunks import Chunk, Reasoning
from ...values import pack, unpack
from .events import Delta

# The types of block that come in fragments, and the field that holds their text.
_TEXT_FIELDS = {"reasoning.text": "text", "reasoning.summary": "summary", "thinking": "thinking"}


class Thinking:
    __slots__ = ("_blocks", "_reasoning", "_reasoning_content", "unkept")

    def __init__(self) -> None:
        self._reasoning_content: bytearray | None = None  # DeepSeek wants even an empty one back
        self._reasoning = bytearray()
        self.unkept = 0
        """The length of the thinking that came in some other way, and does not go back."""
        self._blocks: dict[str, list[dict[str, Any]]] = {}

    @property
    def size(self) -> int:
        """In bytes. Servers send one text under several fields, so this is the longest."""
        blocks = (block for kept in self._blocks.values() for block in kept)
        in_blocks = sum(
            len(value) for block in blocks for value in block.values() if type(value) is bytearray
        )
        return max(len(self._reasoning_content or b""), len(self._reasoning), in_blocks, self.unkept)

    def read(self, delta: Delta, out: list[Chunk]) -> bool:
        """Says whether the delta was progress."""
        text = delta.reasoning_content
        if text is not None:
            if self._reasoning_content is None:
                self._reasoning_content = bytearray()
            self._reasoning_content += text.encode("utf-8", "surrogatepass")
        if delta.reasoning:
            text = text or delta.reasoning
            self._reasoning += delta.reasoning.encode("utf-8", "surrogatepass")
        sealed = False
        if delta.reasoning_details or delta.thinking_blocks:
            details, sealed_details = self._keep("reasoning_details", delta.reasoning_details)
            blocks, sealed_blocks = self._keep("thinking_blocks", delta.thinking_blocks)
            text, sealed = text or details or blocks, sealed_details or sealed_blocks
        if not text:
            return sealed
        out.append(Reasoning(text))
        return sealed or not text.isspace()

    def _keep(self, field: str, fragments: list[dict[str, Any]] | None) -> tuple[str, bool]:
        """Returns their text, and whether any is signed or encrypted."""
        texts, sealed = [], False
        for fragment in fragments or ():
            sealed = sealed or _is_sealed(fragment)
            texts.append(_join(self._blocks.setdefault(field, []), fragment))
        return "".join(texts), sealed

    def fields(self) -> dict[str, Any]:
        """What to add to the assistant's message."""
        fields: dict[str, Any] = {field: list(map(_settled, kept)) for field, kept in self._blocks.items()}
        # Anthropic refuses thinking that has lost its signature.
        blocks = fields.pop("thinking_blocks", ())
        if signed := [block for block in blocks if _is_sealed(block)]:
            fields["thinking_blocks"] = signed
        if self._reasoning_content is not None:
            fields["reasoning_content"] = unpack(self._reasoning_content)
        if self._reasoning and "reasoning_details" not in fields:
            fields["reasoning"] = unpack(self._reasoning)
        return fields


def _is_sealed(block: dict[str, Any]) -> bool:
    return bool(block.get("signature") or block.get("data"))


def _join(kept: list[dict[str, Any]], fragment: dict[str, Any]) -> str:
    """Add a fragment to its block, since a signature covers the block's whole text. Returns what is new."""
    field = _TEXT_FIELDS.get(str(fragment.get("type")))
    if field is None:
        kept.append(fragment)
        return str(fragment.get("text") or fragment.get("summary") or "")
    last = kept[-1] if kept else {}
    text: str = fragment.pop(field, None) or ""
    same = last.get("type") == fragment["type"] and last.get("index") == fragment.get("index")
    follows_signed = last.get("signature") and (
        text or fragment.get("signature") not in (None, "", last["signature"])
    )
    if not same or follows_signed:
        last = {**fragment, field: bytearray()}
        kept.append(last)
    elif fragment.get("signature") and last[field] == pack(text):
        text = ""  # some versions of LiteLLM repeat the whole text beside its signature
    last[field] += pack(text)
    for key, value in fragment.items():
        if value:
            last[key] = value
    return text


def _settled(block: dict[str, Any]) -> dict[str, Any]:
    return {key: unpack(value) if type(value) is bytearray else value for key, value in block.items()}
