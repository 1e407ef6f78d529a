"""OpenAI Responses."""

from ..format import Format
from .decoder import OpenAIResponsesDecoder
from .messages import to_openai_responses

FORMAT = Format(
    name="openai-responses",
    path="/responses",
    decoder=OpenAIResponsesDecoder,
    write_turns=to_openai_responses,
    turns_field="input",
    moved=dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_output_tokens"),
    max_tokens=("max_output_tokens",),
    # Unlike Chat, Responses takes a function as strict unless told otherwise.
    write_tools=lambda functions: [{"type": "function", "strict": False, **each} for each in functions],
    write_choice=lambda mode, name: {"tool_choice": {"type": "function", "name": name} if name else mode},
    write_schema=lambda schema: {"text.format": {"type": "json_schema", **schema}},
    constraints=("text.format", "tool_choice.name"),
)
