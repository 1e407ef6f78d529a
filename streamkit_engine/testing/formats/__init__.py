"""The wire formats, each of which reads a request and renders a reply."""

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
    return next((format for ending, format in _BY_PATH_ENDING.items() if path.endswith(ending)), None)
