"""The request parameters that a caller over HTTP may set.

They are listed, not excluded: gateways take models, keys and endpoints from scores of body fields, and some
fields, such as `previous_response_id`, reach whatever else was stored under the server's key.
"""

from collections.abc import Iterable

from starlette.exceptions import HTTPException

_ALLOWED = frozenset(
    {"system", "instructions", "systemInstruction"}
    | {"max_tokens", "max_completion_tokens", "max_output_tokens", "stop", "stop_sequences"}
    | {"temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "generationConfig"}
    | {"frequency_penalty", "presence_penalty", "repetition_penalty", "repeat_penalty"}
    | {"reasoning", "reasoning_effort", "thinking", "verbosity"}
    | {"response_format", "text", "output_config"}
    | {"tools", "tool_choice", "toolConfig", "parallel_tool_calls"}
)


def check_params(names: Iterable[str]) -> None:
    if refused := sorted(set(names) - _ALLOWED):
        raise HTTPException(
            400, f"params cannot set {', '.join(refused)}; they may set {', '.join(sorted(_ALLOWED))}"
        )
