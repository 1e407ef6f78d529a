"""OpenAI Chat Completions, and the many servers that imitate it."""

from ..format import Format
from .decoder import OpenAIDecoder
from .messages import to_openai

FORMAT = Format(
    name="openai",
    path="/chat/completions",
    decoder=OpenAIDecoder,
    write_turns=to_openai,
    turns_field="messages",
    max_tokens=("max_completion_tokens", "max_tokens", "n_predict"),
    thinking_switches=(
        *("chat_template_kwargs", "thinking", "reasoning_effort"),
        *("reasoning_format", "separate_reasoning", "include_reasoning"),
    ),
    constraints=(
        *("response_format", "tool_choice.function", "json_schema", "grammar", "structured_outputs"),
        *("guided_json", "guided_regex", "guided_grammar", "guided_choice"),
    ),
)
