"""`--template`: `{column}`, `{column.key}` and `{column[0]}`. `str.format` would also reach attributes."""

import os
import re
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

import msgspec

from ...errors import ConfigError
from ...runtime.json import encode
from .json_records import parse_json
from .records import BadRow, listed, plain_name, shown

_PIECE = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]|[^{}]+")
_STEP = re.compile(r"\.([^.\[\]]+)|\[(-?[0-9]{1,9})\]")
_PATH = re.compile(rf"(?:{_STEP.pattern})*")
_BRACES = "For a literal brace, write {{ or }}"

Place = tuple[str, list[str | int]]
"""A column, and the keys and positions that lead to a value within it."""


class Template:
    def __init__(self, text: str) -> None:
        self.placeholders: list[str] = []
        self._literals = [""]
        for piece in _PIECE.finditer(text):
            if piece[1] and plain_name(piece[1]):
                self.placeholders.append(piece[1].strip())
                self._literals.append("")
            elif piece[1] is not None or piece[0] in "{}":
                raise ConfigError(
                    f"--template has a stray {piece[0]} at character {piece.start() + 1}. {_BRACES}"
                )
            else:
                self._literals[-1] += piece[0][0] if piece[0] in ("{{", "}}") else piece[0]
        self._readings = [_readings(placeholder) for placeholder in self.placeholders]

    def _places(self, columns: Collection[str]) -> list[Place | None]:
        known = {plain_name(name): name for name in reversed(list(columns))}
        places: list[Place | None] = []
        for readings in self._readings:
            found = (
                (name if name in columns else known.get(plain_name(name)), path) for name, path in readings
            )
            places.append(next(((column, path) for column, path in found if column is not None), None))
        return places

    def fits(self, columns: Collection[str]) -> bool:
        return all(self._places(columns))

    def match(self, columns: Sequence[str]) -> list[Place]:
        """For each placeholder, the place that it means."""
        places = [place for place in self._places(columns) if place]
        if len(places) < len(self.placeholders):
            raise BadRow(self.lacking(columns))
        return places

    def lacking(self, columns: Sequence[str]) -> str:
        places = self._places(columns)
        missing = self.placeholders[places.index(None) if None in places else 0]
        return f"--template needs the column {shown(missing)} (found {listed(list(columns))}). {_BRACES}"

    def fill(self, record: dict[str, Any], places: list[Place], *, may_be_empty: bool) -> str:
        texts = [_as_text(_within(record, *place) if place[1] else record[place[0]]) for place in places]
        if not (may_be_empty or any(map(str.strip, texts))):
            raise BadRow("every column that --template uses is empty")
        return "".join(map(str.__add__, self._literals, [*texts, ""]))


def read_template(path: str | os.PathLike[str]) -> str:
    """The text of a file, without the line end that editors put after its last line."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            return file.read().removesuffix("\n")
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8 text')}"
        ) from None


def _readings(placeholder: str) -> list[Place]:
    """The longest column name first: a table that was flattened has columns such as `user.name`."""
    cuts = [len(placeholder), *(mark.start() for mark in reversed(list(re.finditer(r"[.\[]", placeholder))))]
    return [
        (placeholder[:cut], [key or int(position) for key, position in _STEP.findall(placeholder, cut)])
        for cut in cuts[:100]
        if cut and _PATH.fullmatch(placeholder, cut)
    ]


def _within(record: dict[str, Any], column: str, path: list[str | int]) -> Any:
    value, reached = record[column], column
    if type(value) is str and value.lstrip().startswith(("{", "[")):  # a table's cell
        value = parse_json(value)
    for step in path:
        written = f".{step}" if isinstance(step, str) else f"[{step}]"
        if isinstance(step, str):
            is_there = type(value) is dict and step in value
        else:
            is_there = type(value) in (list, tuple) and -len(value) <= step < len(value)
        if not is_there:
            raise BadRow(f"--template needs {shown(reached + written)}, but {reached} is {shown(value)}")
        value, reached = value[step], reached + written
    return value


def _as_text(value: Any) -> str:
    if type(value) is str:
        return value
    if value is None or value != value:  # NaN
        return ""
    if type(value) is bytes:
        raise BadRow("--template cannot write bytes as text; to send an image or a PDF, use --attach")
    if isinstance(value, datetime):  # pandas has a subclass, which would be written in another way
        return value.isoformat()
    written = encode(value)
    # A date or a decimal is JSON text, and is wanted without its quotes.
    return msgspec.json.decode(written, type=str) if written.startswith(b'"') else written.decode()
