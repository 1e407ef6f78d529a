"""The wire formats, each of which reads a request and renders a reply."""

from typing import Any

from ..http import HTTPRequest
from .anthropic import Anthropic
from .base import Format
from .gemini import Gemini
from .generic import GenericSSE
from .openai_chat import OpenAIChat
from .openai_responses import OpenAIResponses

_BY_PATH_ENDING: dict[str, type[Format]] = {
    "/chat/completions": OpenAIChat,
    "/responses": OpenAIResponses,
    "/messages": Anthropic,
    ":streamGenerateContent": Gemini,
    ":generateContent": Gemini,
    "/sse": GenericSSE,
}


def format_for(path: str) -> type[Format] | None:
    for ending, format in _BY_PATH_ENDING.items():
        if path.endswith(ending):
            return format
    return None


def model_list(http: HTTPRequest, names: list[str]) -> dict[str, Any]:
    """OpenAI and Anthropic list their models at the same path, so only a header tells which is meant."""
    if "anthropic-version" in http.headers:
        return Anthropic.models(names)
    return (Gemini if http.path.endswith("/v1beta/models") else Format).models(names)
