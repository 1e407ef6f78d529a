"""`--template`. Only `{column}` is substituted: `str.format` would also reach into attributes."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from ...errors import ConfigError
from .records import BadRow, listed, plain_name, shown

_PIECE = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]|[^{}]+")
_BRACES = "For a literal brace, write {{ or }}"


class Template:
    def __init__(self, text: str) -> None:
        self.columns: list[str] = []
        self._literals = [""]
        for piece in _PIECE.finditer(text):
            if piece[1] and plain_name(piece[1]):
                self.columns.append(piece[1].strip())
                self._literals.append("")
            elif piece[1] is not None or piece[0] in "{}":
                raise ConfigError(
                    f"--template has a stray {piece[0]} at character {piece.start() + 1}. {_BRACES}"
                )
            else:
                self._literals[-1] += piece[0][0] if piece[0] in ("{{", "}}") else piece[0]
        if not self.columns:
            raise ConfigError("--template names no {column}, so every row would get the same prompt")

    def match(self, columns: Sequence[str]) -> list[str]:
        """For each placeholder, the column that it means."""
        known = {plain_name(name): name for name in reversed(columns)}
        try:
            return [name if name in columns else known[plain_name(name)] for name in self.columns]
        except KeyError:
            raise BadRow(self.lacking(columns)) from None

    def lacking(self, columns: Sequence[str]) -> str:
        known = set(map(plain_name, columns))
        missing = next((name for name in self.columns if plain_name(name) not in known), self.columns[0])
        return f"--template needs the column {shown(missing)} (found {listed(list(columns))}). {_BRACES}"

    def fill(self, values: list[Any]) -> str:
        texts = [_as_text(value) for value in values]
        if not any(map(str.strip, texts)):
            raise BadRow("every column that --template uses is empty")
        return "".join(map(str.__add__, self._literals, [*texts, ""]))


def _as_text(value: Any) -> str:
    if type(value) is str:
        return value
    return "" if value is None else msgspec.json.encode(value).decode()
