"""Which columns are request parameters, and of what type.

A name is listed only if a data set would hardly use it for anything else. `user`, `metadata`, `n`,
`store`, `background` and the like are carried to the output; under `params` they reach the provider.
"""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

from ...errors import ConfigError
from .json_records import parse_json
from .records import BadRow, plain_name, shown

_WHOLE = re.compile(r"([+-]?[0-9]{1,30})(?:[.,]00?)?")  # not 1.000 or 1,000, which can be read two ways
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def _integer(value: Any) -> int:
    if type(value) is int:
        return value
    if type(value) is float and value.is_integer():
        return int(value)
    if type(value) is str and (found := _WHOLE.fullmatch(value.strip())):
        return int(found[1])
    raise BadRow("a whole number in plain digits")


def _number(value: Any) -> float:
    if type(value) is str:
        try:
            # These parameters are all small, so a comma can only be a decimal mark.
            value = float(value.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            raise BadRow("a number") from None
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return value
    raise BadRow("a number")


def _flag(value: Any) -> bool:
    if (truth := _TRUTHS.get(str(value).strip().lower())) is None:
        raise BadRow("true or false")
    return truth


def _flag_or_count(value: Any) -> bool | int:
    return _integer(value) if str(value).strip().isdecimal() else _flag(value)


def structure(value: Any) -> Any:
    """A list or an object, which a table holds as JSON in a cell."""
    if type(value) is str:
        try:
            value = parse_json(value)
        except BadRow as problem:
            raise BadRow(f"a JSON list or object ({problem})") from None
    if type(value) not in (list, dict):
        raise BadRow("a JSON list or object")
    return value


def _word(value: Any) -> Any:
    """A word such as `auto`, or the object that some formats take instead."""
    if type(value) is not str:
        return value
    return structure(value) if value.lstrip().startswith("{") else value.strip()


def _stop(value: Any) -> Any:
    return structure(value) if type(value) is str and re.match(r'\s*\[\s*("|\]$)', value) else value


def _stop_list(value: Any) -> Any:
    value = _stop(value)
    return [value] if type(value) is str else value


_NAMES: dict[Callable[[Any], Any], str] = {
    _integer: "max_tokens max_completion_tokens max_output_tokens max_tool_calls min_tokens seed top_k"
    " top_logprobs",
    _number: "temperature top_p min_p frequency_penalty presence_penalty repetition_penalty repeat_penalty",
    _flag: "parallel_tool_calls",
    _flag_or_count: "logprobs",
    _stop: "stop",
    _stop_list: "stop_sequences",
    _word: "tool_choice function_call reasoning_effort verbosity service_tier truncation inference_geo"
    " previous_response_id prompt_cache_key prompt_cache_retention safety_identifier cached_content"
    " response_mime_type",
    structure: "tools functions response_format logit_bias modalities web_search_options stream_options"
    " prompt_cache_options context_management output_config cache_control mcp_servers chat_template_kwargs"
    " generation_config safety_settings tool_config thinking_config response_schema response_json_schema"
    " system_instruction",
}
CONVERTERS = {name: convert for convert, names in _NAMES.items() for name in names.split()}

GEMINI_SPELLINGS = {
    plain_name(name): name
    for name in ("generationConfig", "safetySettings", "toolConfig", "systemInstruction", "cachedContent")
}

_SETTINGS = {
    "reasoning": {"effort", "summary", "max_tokens", "enabled", "exclude"},
    "thinking": {"type", "budget_tokens"},
    "text": {"format", "verbosity"},
}
SOMETIMES_PARAMS = _SETTINGS.keys()


def is_blank(name: str, value: Any) -> bool:
    if type(value) is not str:
        return value is None or (type(value) is float and math.isnan(value))
    if name.startswith("stop"):
        return not value.strip(" ")  # a stop sequence can be any word, or a line break
    return value.strip().lower() in ("", "na", "n/a", "#n/a", "nan", "null")


def as_setting(name: str, value: Any) -> dict[str, Any] | None:
    """`reasoning`, `thinking` and `text` are parameters if they hold the provider's object, else data."""
    if type(value) is str and value.startswith("{"):
        try:
            value = parse_json(value)
        except BadRow:
            return None
    return value if type(value) is dict and not _SETTINGS[name].isdisjoint(value) else None


def parse_params(pairs: Iterable[str]) -> dict[str, Any]:
    """`--param key=value` options. A value is JSON if it parses, and else is read like a cell."""
    params = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        key = key.strip()
        if not (key and equals):
            raise ConfigError(f"--param takes key=value, such as temperature=0.2, not {shown(pair)}")
        if key in ("model", "messages", "stream"):
            raise ConfigError(f"--param cannot set {key}, which streamkit fills in itself")
        try:
            params[key] = parse_json(text)
        except BadRow:
            try:
                params[key] = CONVERTERS.get(key, str)(text)
            except BadRow as expected:
                raise ConfigError(f"--param {key} must be {expected}, not {shown(text)}") from None
    return params
