"""The request parameters that a job may set. The model, key and endpoint belong to whoever runs it.

They are listed, not excluded: gateways take models, keys and endpoints from scores of body fields, and some
fields, such as `previous_response_id`, reach whatever else was stored under the key.
"""

import re
from collections.abc import Mapping
from typing import Any

from ..errors import ConfigError

# These only shape the answer.
FOR_ANYONE = frozenset(
    {"system", "instructions", "systemInstruction"}
    | {"max_tokens", "max_completion_tokens", "max_output_tokens", "stop", "stop_sequences"}
    | {"temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "generationConfig"}
    | {"frequency_penalty", "presence_penalty", "repetition_penalty", "repeat_penalty"}
    | {"reasoning", "reasoning_effort", "thinking", "verbosity"}
    | {"response_format", "text", "output_config"}
    | {"tools", "tool_choice", "toolConfig", "parallel_tool_calls"}
)
# The owner's own programs and batches may also decide the price, what the provider keeps, and for whom.
FOR_PROGRAMS = FOR_ANYONE | frozenset(
    {"background", "store", "service_tier", "inference_geo", "user", "safety_identifier", "safetySettings"}
    | {"cache_control", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    | {"n", "logprobs", "top_logprobs", "include", "modalities", "stream_options"}
    | {"min_tokens", "n_predict", "max_tool_calls", "truncation", "context_management"}
    | {"functions", "function_call", "web_search_options", "chat_template_kwargs"}
    | {"system_instruction", "generation_config", "safety_settings", "tool_config", "thinking_config"}
    | {"output_format", "response_schema", "response_json_schema", "response_mime_type"}
)
# A provider's other tools read files that were stored under the key, or call a host of the job's choice.
_TOOL_KINDS = re.compile(r"function|custom|function_?declarations|web_search\w*|google_?search", re.I)


def check_params(params: Mapping[str, Any], allowed: frozenset[str]) -> None:
    if refused := sorted(params.keys() - allowed):
        raise ConfigError(
            f"params cannot set {', '.join(refused)}; they may set {', '.join(sorted(allowed))}"
        )
    tools = params.get("tools") or ()
    if not (isinstance(tools, list | tuple) and all(isinstance(tool, dict) for tool in tools)):
        raise ConfigError("params.tools must be a list of objects")
    for tool in tools:
        for kind in _kinds(tool):
            if not _TOOL_KINDS.fullmatch(kind):
                raise ConfigError(f"params.tools may hold only functions and web search, not {kind!r}")


def _kinds(tool: dict[str, Any]) -> list[str]:
    """Anthropic's functions need no type, and Gemini's tools are named by their keys."""
    kinds = (
        [str(tool["type"])] if "type" in tool else ["function"] if "input_schema" in tool else sorted(tool)
    )
    # For OpenAI Responses, the nested fields move up a level, where a `type` among them would be the tool's.
    nested = (tool.get("function"), tool.get("custom"))
    return kinds + [str(each["type"]) for each in nested if isinstance(each, dict) and "type" in each]
