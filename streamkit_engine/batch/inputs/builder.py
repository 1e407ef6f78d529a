"""From one record of any format to a request: what is asked, how, and what is only carried along."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import msgspec

from .attachments import File, files_in
from .conversations import as_conversation, as_messages
from .layout import Layout, Uses
from .params import CONVERTERS, GEMINI_SPELLINGS, SOMETIMES_PARAMS, as_setting, is_blank, structure
from .records import BadRow, listed, plain_name, shown

Prompt = str | list[dict[str, Any]]

_BATCH_URLS = ("/chat/completions", "/responses", "/messages")
_SYSTEM_PARAMS = frozenset({"system", "instructions", "system_instruction", "systemInstruction"})


class Row(msgspec.Struct):
    """One row of the input, as a request."""

    id: str | int | float
    """As given, or else the row's number (`row-N` where a given id is N). `str(id)` is unique."""
    id_given: bool
    line: int
    prompt: Prompt
    params: dict[str, Any]
    model: str | None
    """As the row spells it, which in a batch file is without a preset."""
    extra: dict[str, Any]
    """Its columns apart from `id`, for the output."""
    files: list[File] | None = None
    problem: str | None = None
    """Why it cannot be sent. Only with `keep_going`."""


class RowBuilder:
    """`folder` is where the input's relative paths start. With `padded`, see `_without_nulls`."""

    def __init__(
        self, system: str | None, uses: Uses, params: Mapping[str, Any], folder: str, padded: bool
    ) -> None:
        self._system, self._template, self._folder, self._padded = system, uses.template, folder, padded
        self._params = dict(params)
        self._layout = lru_cache(256)(lambda columns: Layout(columns, uses))

    def build(self, record: Any, number: int, line: int) -> Row:
        """A row that cannot be used has a `problem`, and as much else as could be made out."""
        row = Row(number, False, line, "", self._params.copy(), None, {})
        try:
            self._fill(row, {"prompt": record} if type(record) is str else record)
        except BadRow as problem:
            row.problem = str(problem)
        return row

    def _fill(self, row: Row, record: Any) -> None:
        if type(record) is not dict:
            if isinstance(record, BadRow):
                raise record
            raise BadRow(f'expected an object such as {{"prompt": "Hello"}}, not {shown(record)}')
        row.extra = record
        layout = self._layout(tuple(record))
        given = {}
        for role, column in layout.roles.items():
            value = record[column]
            if value.strip() if type(value) is str else value is not None:
                given[role] = _without_nulls(value) if self._padded else value
        if "id" in given:
            row.id, row.id_given = _id(given["id"]), True
        if layout.names_id:
            row.extra = record.copy()
            del row.extra["id"]
        for column, name in layout.params:
            _add_param(row, name, _without_nulls(record[column]) if self._padded else record[column])
        if ("params" in given or "body" in record) and (body := self._body(record, given)):
            _unpack(body, row, given)
        if layout.attached:
            row.files = [file for name in layout.attached for file in files_in(record[name], self._folder)]
        if self._template:
            if "messages" in given or "prompt" in given:
                raise BadRow("--template cannot be used on a batch line, which is already a whole request")
            row.prompt = self._template.fill(record, layout.places, may_be_empty=bool(row.files))
        else:
            row.prompt = _prompt(given, record)
        if "model" in given:
            if type(given["model"]) is not str:
                raise BadRow(f"model must be text, not {shown(given['model'])}. {_if_data('model')}")
            row.model = given["model"].strip()
        if self._system or "system" in given:
            self._add_system(row, given.get("system"))

    def _body(self, record: dict[str, Any], given: dict[str, Any]) -> Any:
        """What the row says to send as it is: its `params`, or the body of an OpenAI batch line."""
        if "params" in given:
            body = _converted("params", structure, given["params"])
            if type(body) is not dict:
                raise BadRow(f"params must be an object, not {shown(body)}")
            return body
        body = record["body"]
        if type(body) is not dict or self._template or "prompt" in given or "messages" in given:
            return None
        url = record.get("url")
        if url and not str(url).strip().rstrip("/").endswith(_BATCH_URLS):
            raise BadRow(f"{shown(url)} is not a chat endpoint, so it cannot be streamed")
        return _without_nulls(body) if self._padded else body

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


def _without_nulls(value: Any) -> Any:
    """Arrow pads each object of a column with nulls for the others' fields, which providers refuse."""
    if type(value) is dict:
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if type(value) is list else value


def _if_data(name: str) -> str:
    return f"If the column is only data, pass --carry {name}"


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
    raise BadRow(f"an id must be text or a number, not {shown(value)}. {_if_data('id')}")


def _converted(column: str, convert: Callable[[Any], Any], value: Any) -> Any:
    try:
        return convert(value)
    except BadRow as expected:
        raise BadRow(f"{column} must be {expected}, not {shown(value)}. {_if_data(column)}") from None


def _add_param(row: Row, name: str, value: Any) -> None:
    if name in SOMETIMES_PARAMS:
        if setting := as_setting(name, value):
            row.params[name] = setting
    elif not is_blank(name, value):
        convert = CONVERTERS.get(name)
        row.params[GEMINI_SPELLINGS.get(name, name)] = _converted(name, convert, value) if convert else value


def _prompt(given: dict[str, Any], record: dict[str, Any]) -> Prompt:
    prompt = given.get("prompt")
    if "messages" in given:
        if prompt is not None:
            raise BadRow("the row has both prompt and messages; keep one, or use --template '{prompt}'")
        return as_messages(_converted("messages", structure, given["messages"]))
    if type(prompt) is str and prompt.strip():
        return prompt
    if type(prompt) is list:
        return as_messages(prompt)
    if prompt is not None:
        raise BadRow(f"the prompt must be text, not {shown(prompt)}")
    if "conversation" in given:
        return as_conversation(_converted("conversations", structure, given["conversation"]))
    if any(plain_name(column) in ("prompt", "messages") for column in record):
        raise BadRow("the prompt is empty")
    raise BadRow(
        f"no prompt or messages (found {listed(list(record))}); "
        "to build the prompt from other columns, use --template '{column}'"
    )
