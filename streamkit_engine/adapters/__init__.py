"""Bytes or events in, chunks out: one decoder for each wire format. No SDK is imported.

Every `from_*` function takes a sync or async iterable (or an awaitable of one) of SDK objects, dicts,
bytes or text, or an HTTP response, and closes it. Its `options` are those of `Decoder`.
"""

from typing import Any

from .calls import tool_result
from .decoder import Decoder
from .formats.ai_sdk.decoder import AISDKDecoder
from .formats.ai_sdk.messages import parse_ai_sdk_message
from .formats.anthropic.decoder import AnthropicDecoder
from .formats.anthropic.messages import parse_anthropic_message, to_anthropic
from .formats.gemini.checkpoint import Checkpoint
from .formats.gemini.decoder import GeminiDecoder
from .formats.gemini.messages import to_gemini
from .formats.generic.decoder import EventMap, SSEDecoder, SSEEvent, parse_sse
from .formats.openai_chat.decoder import OpenAIDecoder
from .formats.openai_chat.messages import parse_openai_message, to_openai
from .formats.openai_responses.decoder import OpenAIResponsesDecoder
from .formats.openai_responses.messages import to_openai_responses
from .reply import Decoded

__all__ = [
    "AISDKDecoder",
    "AnthropicDecoder",
    "Checkpoint",
    "Decoded",
    "Decoder",
    "GeminiDecoder",
    "OpenAIDecoder",
    "OpenAIResponsesDecoder",
    "SSEDecoder",
    "SSEEvent",
    "from_ai_sdk",
    "from_anthropic",
    "from_gemini",
    "from_openai",
    "from_openai_responses",
    "from_sse",
    "parse_ai_sdk_message",
    "parse_anthropic_message",
    "parse_openai_message",
    "parse_sse",
    "to_anthropic",
    "to_gemini",
    "to_openai",
    "to_openai_responses",
    "tool_result",
]


def from_openai(source: object, **options: Any) -> Decoded:
    """Read an OpenAI Chat Completions stream, or a compatible server's.

    `source` is an SDK's stream, an HTTP response, or an iterable of events or bytes. `options` are those of
    `Decoder`, such as `finish_reasons=`.
    """
    return Decoded(source, OpenAIDecoder(**options))


def from_openai_responses(source: object, **options: Any) -> Decoded:
    """Read an OpenAI Responses stream.

    `source` is an SDK's stream, an HTTP response, or an iterable of events or bytes. `options` are those of
    `Decoder`, such as `finish_reasons=`.
    """
    return Decoded(source, OpenAIResponsesDecoder(**options))


def from_anthropic(source: object, **options: Any) -> Decoded:
    """Read an Anthropic Messages stream.

    `source` is an SDK's stream, an HTTP response, or an iterable of events or bytes. `options` are those of
    `Decoder`, such as `finish_reasons=`.
    """
    return Decoded(source, AnthropicDecoder(**options))


def from_gemini(source: object, **options: Any) -> Decoded:
    """Read a Gemini stream.

    `source` is an SDK's stream, an HTTP response, or an iterable of events or bytes. `options` are those of
    `Decoder`, such as `finish_reasons=`.
    """
    return Decoded(source, GeminiDecoder(**options))


def from_ai_sdk(source: object, **options: Any) -> Decoded:
    """Read a Vercel AI SDK stream: UI messages, v4 data lines or `fullStream` parts.

    `source` is an SDK's stream, an HTTP response, or an iterable of events or bytes. `options` are those of
    `Decoder`, such as `finish_reasons=`.
    """
    return Decoded(source, AISDKDecoder(**options))


def from_sse(
    source: object, map: EventMap | None = None, *, done_on_close: bool = False, **options: Any
) -> Decoded:
    """Read any server-sent event stream. See `SSEDecoder` and `Decoder` for the options."""
    return Decoded(source, SSEDecoder(map, done_on_close=done_on_close, **options))
