"""Markdown cut into blocks that, drawn one after another, look like rich's drawing of the whole."""

import re
from collections import ChainMap
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions
from rich.markdown import Markdown
from rich.segment import Segment

from .escapes import inert

References = dict[str, Any]

_parser = MarkdownIt().enable("strikethrough").enable("table")  # as rich sets it up
_BLANK_LINE = re.compile(r"\n[ \t]*\n")
_LETTER = re.compile(r"[^\W\d_]")


def _outline(source: str, references: References) -> list[Token]:
    tokens: list[Token] = []
    _parser.block.parse(source, _parser, {"references": references}, tokens)
    return [token for token in tokens if token.level == 0 and token.map]


class Block:
    def __init__(self, source: str, *, spaced: bool, ends_in_rule: bool = False) -> None:
        self.source = source
        self.spaced = spaced
        """Something comes before it that rich leaves an empty line after: anything but a rule."""
        self.ends_in_rule = ends_in_rule
        self.references: References = {}
        if "]:" in source:
            _outline(source, self.references)
        self._drawn: list[Segment] = []
        self._drawn_for: object = None

    def draw(
        self, console: Console, options: ConsoleOptions, references: References, theme: str
    ) -> list[Segment]:
        wanted = (console, options, "]" in self.source and (references, len(references)))
        if wanted != self._drawn_for:
            self._drawn, self._drawn_for = self.draw_once(console, options, references, theme), wanted
        return self._drawn

    def draw_once(
        self, console: Console, options: ConsoleOptions, references: References, theme: str
    ) -> list[Segment]:
        markdown = Markdown("", code_theme=theme)
        markdown.parsed = _parser.parse(self.source, {"references": ChainMap({}, references)})
        _disarm(markdown.parsed)
        if self.spaced:
            markdown.parsed.insert(0, Token("html_block", "", 0))  # draws nothing, but counts as a block
        return list(console.render(markdown, options))


def _disarm(tokens: Iterable[Token]) -> None:
    """Parsing decodes `&#x202e;`, and `%1b` in the text of a link, so clean text can turn active again."""
    for token in tokens:
        token.content = inert(token.content)
        if token.children:
            token.children = _with_paired_keys(token.children)
            _disarm(token.children)


def _with_paired_keys(tokens: list[Token]) -> list[Token]:
    """A stray `</kbd>` crashes rich, and a stray `<kbd>` restyles all the blocks after it."""
    opened: list[int] = []
    stray: set[int] = set()
    for at, token in enumerate(tokens):
        if token.type == "html_inline" and token.content == "<kbd>":
            opened.append(at)
        elif token.type == "html_inline" and token.content == "</kbd>":
            if opened:
                opened.pop()
            else:
                stray.add(at)
    stray.update(opened)
    return [token for at, token in enumerate(tokens) if at not in stray]


def split_finished(source: str, *, spaced: bool) -> tuple[list[Block], str]:
    """The blocks that no further text can change, and the rest.

    A block is finished once an empty line and the start of another top-level block follow it. A line that
    is still arriving counts from its first letter: until then, `1` may yet become the next item of a list.
    """
    if not _BLANK_LINE.search(source):
        return [], source
    last_line = source.rfind("\n") + 1
    decided = source if _LETTER.search(source, last_line) else source[:last_line]
    lines = decided.split("\n")
    offsets = [0, *accumulate(len(line) + 1 for line in lines)]
    blocks: list[Block] = []
    start = 0
    previous: Token | None = None
    for token in _outline(decided, {}):
        assert token.map
        line = token.map[0]
        if previous and not lines[line - 1].strip(" \t"):
            blocks.append(
                Block(source[start : offsets[line]], spaced=spaced, ends_in_rule=previous.type == "hr")
            )
            start, spaced = offsets[line], previous.type != "hr"
        previous = token
    return blocks, source[start:]
