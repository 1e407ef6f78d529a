"""From one record of any format to a request: what is asked, how, and what is only carried along."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import msgspec

from .params import CONVERTERS, GEMINI_SPELLINGS, SOMETIMES_PARAMS, as_setting, is_blank, structure
from .records import MAX_COLUMNS, BadRow, listed, plain_name, shown
from .template import Template

Prompt = str | list[dict[str, Any]]

_PURPOSES = {
    name: name for name in ("id", "custom_id", "prompt", "messages", "model", "params", "system")
} | {
    "system_prompt": "system",
    "instructions": "system",
}
_ROLE = re.compile("[a-z_]+")
_BATCH_ENVELOPE = ("method", "url", "body")
_BATCH_URLS = ("/chat/completions", "/responses", "/messages")
_SYSTEM_PARAMS = frozenset({"system", "instructions", "system_instruction", "systemInstruction"})


class Row(msgspec.Struct):
    id: str | int | float
    """As given, or else the row's number (`row-N` where a given id is N). `str(id)` is unique."""
    id_given: bool
    line: int
    prompt: Prompt
    params: dict[str, Any]
    model: str | None
    """As the row spells it, which in a batch file is without a preset."""
    extra: dict[str, Any]
    """The other columns, for the output."""


class _Layout:
    """What each column is for. Most files have one set of columns, so this is worked out once."""

    def __init__(self, columns: tuple[str, ...], template: Template | None) -> None:
        if len(columns) > MAX_COLUMNS:
            raise BadRow(f"over the limit of {MAX_COLUMNS:,} columns")
        self.filled = template.match(columns) if template else []
        self.roles: dict[str, str] = {}
        self.params: list[tuple[str, str]] = []
        self.carried: list[str] = []
        for column in columns:
            name = plain_name(column)
            role = _PURPOSES.get(name)
            # A column in the template is data, even if it is called `temperature` or `model`.
            is_data = column in self.filled and role not in ("id", "custom_id")
            if template and role in ("prompt", "messages"):
                self.carried += [] if is_data else [column]
            elif role and not is_data:
                if (other := self.roles.setdefault(role, column)) != column:
                    raise BadRow(f"both {shown(other)} and {shown(column)} give the {role}; rename one")
            elif not is_data and (name in CONVERTERS or name in SOMETIMES_PARAMS):
                self.params.append((column, name))
                self.carried += [column] if name in SOMETIMES_PARAMS else []
            else:
                self.carried.append(column)
        custom_id = self.roles.pop("custom_id", None)
        if custom_id and self.roles.setdefault("id", custom_id) != custom_id:
            self.carried.append(custom_id)


class RowBuilder:
    def __init__(self, system: str | None, template: Template | None, params: Mapping[str, Any]) -> None:
        self._system = system
        self._template = template
        self._params = dict(params)
        self._layout = lru_cache(256)(lambda columns: _Layout(columns, template))

    def build(self, record: Any, number: int, line: int) -> Row:
        if type(record) is str:
            record = {"prompt": record}
        elif type(record) is not dict:
            if isinstance(record, BadRow):
                raise record
            raise BadRow(f'expected an object such as {{"prompt": "Hello"}}, not {shown(record)}')
        layout = self._layout(tuple(record))
        given = {}
        for role, column in layout.roles.items():
            value = record[column]
            if value.strip() if type(value) is str else value is not None:
                given[role] = value
        row = Row(number, False, line, "", self._params.copy(), None, {})
        for column in layout.carried:
            row.extra[column] = record[column]
        if "id" in given:
            row.id, row.id_given = _id(given["id"]), True
        for column, name in layout.params:
            _add_param(row, column, name, record[column])
        if ("params" in given or "body" in record) and (body := self._body(row, given)):
            _unpack(body, row, given)
        if self._template:
            if "messages" in given or "prompt" in given:
                raise BadRow("--template cannot be used on a batch line, which is already a whole request")
            row.prompt = self._template.fill([record[column] for column in layout.filled])
        else:
            row.prompt = _prompt(given, record)
        if "model" in given:
            if type(given["model"]) is not str:
                raise BadRow(f"model must be text, not {shown(given['model'])}")
            row.model = given["model"].strip()
        if self._system or "system" in given:
            self._add_system(row, given.get("system"))
        return row

    def _body(self, row: Row, given: dict[str, Any]) -> dict[str, Any] | None:
        """What the row says to send as it is: its `params`, or the body of an OpenAI batch line."""
        if "params" in given:
            body = _converted("params", structure, given["params"])
            if type(body) is not dict:
                raise BadRow(f"params must be an object, not {shown(body)}")
            return body
        body = row.extra.get("body")
        if type(body) is not dict or self._template or "prompt" in given or "messages" in given:
            return None
        url = row.extra.get("url")
        if url and not str(url).strip().rstrip("/").endswith(_BATCH_URLS):
            raise BadRow(f"{shown(url)} is not a chat endpoint, so it cannot be streamed")
        for column in _BATCH_ENVELOPE:
            row.extra.pop(column, None)
        return body

    def _add_system(self, row: Row, own: Any) -> None:
        messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
        if own is not None and type(own) not in (str, list):
            raise BadRow(f"the system prompt must be text, not {shown(own)}")
        if own or (
            self._system
            and _SYSTEM_PARAMS.isdisjoint(row.params)
            and not any(message.get("role") in ("system", "developer") for message in messages)
        ):
            row.prompt = [{"role": "system", "content": own or self._system}, *messages]


def _unpack(body: dict[str, Any], row: Row, given: dict[str, Any]) -> None:
    """Move a request body's parameters to the row, and its model and conversation to `given`."""
    body = body.copy()
    body.pop("stream", None)
    if model := body.pop("model", None):
        given["model"] = model
    for key, role in (("messages", "messages"), ("input", "prompt")):
        if key in body:
            if role in given:
                raise BadRow(f"the row has a {role} column and also {key} in its params; keep one")
            given[role] = body.pop(key)
    row.params.update(body)


def _id(value: Any) -> str | int | float:
    if type(value) is str:
        return value.strip()
    if type(value) is int or type(value) is float:
        return value
    raise BadRow(f"an id must be text or a number, not {shown(value)}")


def _converted(column: str, convert: Callable[[Any], Any], value: Any) -> Any:
    try:
        return convert(value)
    except BadRow as expected:
        advice = "If the column is not meant for the model, rename it"
        raise BadRow(f"{column.strip()} must be {expected}, not {shown(value)}. {advice}") from None


def _add_param(row: Row, column: str, name: str, value: Any) -> None:
    if name in SOMETIMES_PARAMS:
        if setting := as_setting(name, value):
            row.params[name] = setting
            del row.extra[column]
    elif not is_blank(name, value):
        row.params[GEMINI_SPELLINGS.get(name, name)] = _converted(name, CONVERTERS[name], value)


def _prompt(given: dict[str, Any], record: dict[str, Any]) -> Prompt:
    prompt = given.get("prompt")
    if "messages" in given:
        if prompt is not None:
            raise BadRow("the row has both prompt and messages; keep one, or use --template '{prompt}'")
        return _messages(_converted("messages", structure, given["messages"]))
    if type(prompt) is str and prompt.strip():
        return prompt
    if type(prompt) is list:
        return _messages(prompt)
    if prompt is not None:
        raise BadRow(f"the prompt must be text, not {shown(prompt)}")
    if any(plain_name(column) in ("prompt", "messages") for column in record):
        raise BadRow("the prompt is empty")
    raise BadRow(
        f"no prompt or messages (found {listed(list(record))}); "
        "to build the prompt from other columns, use --template '{column}'"
    )


def _messages(messages: Any) -> list[dict[str, Any]]:
    if type(messages) is not list or not messages:
        raise BadRow(f"messages must be a list of at least one message, not {shown(messages)}")
    for number, message in enumerate(messages, 1):
        # Items of the Responses format may have a type instead.
        if type(message) is not dict or type(message.get("role", message.get("type"))) is not str:
            raise BadRow(f"message {number} must be an object with a role, not {shown(message)}")
        if not _ROLE.fullmatch(message.get("role", "user")):
            role = shown(message["role"])
            raise BadRow(f"message {number} has the role {role}; a role is a lower-case word such as user")
        if message.keys() == {"role"}:
            raise BadRow(f"message {number} has no content")
    return messages
