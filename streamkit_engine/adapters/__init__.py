"""Bytes or events in, chunks out: one decoder for each wire format. No SDK is imported."""

from .calls import tool_result
from .closing import close_source
from .decoded import Decoded
from .decoder import Decoder
from .openai_chat import OpenAIDecoder

__all__ = ["Decoded", "Decoder", "OpenAIDecoder", "close_source", "from_openai", "tool_result"]


def from_openai(source: object, **limits: int) -> Decoded:
    """Read an OpenAI Chat Completions stream, or a compatible server's."""
    return Decoded(source, OpenAIDecoder(**limits))
