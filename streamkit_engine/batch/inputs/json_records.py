"""JSON with a value a line, and JSON laid out freely: an array, or one value after another."""

import json
import re
from typing import Any, TextIO

import msgspec

from .records import HAS_NUL, MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_LONG, BadRow, Records, lines_of

_BLOCK = 2**16
_BLANK = " \t\n\ufeff"  # joining files leaves byte-order marks between rows
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_TOO_DEEP = f"the row is nested more than {MAX_DEPTH} deep"
ANTHROPIC_BATCH = re.compile(r'\{\s*"requests"\s*:\s*(?=\[\s*\{\s*"(custom_id|params)")')

_decode_quickly = msgspec.json.Decoder().decode
# Python and pandas write NaN for a missing value.
_decoder = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))


def parse_json(text: str) -> Any:
    try:
        value = _decode_quickly(text)
    except (ValueError, RecursionError, msgspec.DecodeError):
        try:
            value = _decoder.decode(text)
        except (ValueError, RecursionError) as error:
            raise BadRow(_explain(error)) from None
        _check_encodable(value, text)
    if len(text) > 2 * MAX_DEPTH:
        _check_depth(value)
    return value


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 15, 0) : error.pos + 15].strip()
        return f"not valid JSON: {error.msg.removesuffix(' at').removesuffix(' starting')}, near {near!r}"
    return _TOO_DEEP if isinstance(error, RecursionError) else "a number has too many digits"


def _check_encodable(value: Any, text: str) -> None:
    if _SURROGATE.search(text):
        _check_depth(value)
        try:
            msgspec.json.encode(value)
        except UnicodeEncodeError:
            raise BadRow("a \\ud800 to \\udfff escape lacks its other half, so it is no character") from None


def _check_depth(value: Any) -> None:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_DEPTH):
        if not level:
            return
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
    if level:
        raise BadRow(_TOO_DEEP)


def read_json_lines(file: TextIO) -> Records:
    for number, line in enumerate(lines_of(file), 1):
        if line := line.lstrip("\ufeff").strip():
            try:
                yield number, parse_json(line.removesuffix(","))
            except BadRow as problem:
                yield number, problem


class _Scanner:
    """A window on a file that may be one line of any length."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._text = ""
        self._at = 0
        self.line = 1

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        if len(rest) > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LONG, self.line)
        # Doubling keeps the re-parsing of a long row linear.
        more = self._file.read(max(_BLOCK, len(rest)))
        self._text, self._at = rest + more, 0
        if "\0" in more:
            raise BadRow(HAS_NUL, self.line + self._text.count("\n", 0, self._text.index("\0")))
        return bool(more)

    def _move_to(self, at: int) -> None:
        self.line += self._text.count("\n", self._at, at)
        self._at = at

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while not (found := _NOT_BLANK.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        if found.start() != self._at:
            self._move_to(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def take_pattern(self, pattern: re.Pattern[str]) -> bool:
        self.peek()
        if found := pattern.match(self._text, self._at):
            self._move_to(found.end())
        return bool(found)

    def record(self) -> tuple[int, Any]:
        self.peek()
        line = self.line
        value, end = self._decode()
        text = self._text[self._at : end]
        self._move_to(end)
        try:
            _check_encodable(value, text)
            if len(text) > 2 * MAX_DEPTH:
                _check_depth(value)
        except BadRow as problem:
            return line, problem
        return line, value

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return _decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._at, error.pos)
                maybe_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if not (maybe_cut and self._read_more()):
                    raise BadRow(_explain(error), line) from None
            except (ValueError, RecursionError) as error:
                raise BadRow(_explain(error), self.line) from None


def read_json(file: TextIO) -> Records:
    scanner = _Scanner(file)
    if scanner.take_pattern(ANTHROPIC_BATCH):
        yield from _read_array(scanner)
        if not scanner.take("}"):
            raise BadRow("not valid JSON: expected } after the requests", scanner.line)
    while first := scanner.peek():
        if first == "[":
            yield from _read_array(scanner)
        else:
            yield scanner.record()
            scanner.take(",")


def _read_array(scanner: _Scanner) -> Records:
    scanner.take("[")
    while not scanner.take("]"):
        if not scanner.peek():
            raise BadRow("the array has no closing ]; is the file cut short?", scanner.line)
        yield scanner.record()
        if not scanner.take(",") and scanner.peek() not in ("]", ""):
            raise BadRow("not valid JSON: expected a comma or ] before this", scanner.line)
