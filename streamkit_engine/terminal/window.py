"""The last screenful of a Markdown text, with just enough before it to look right."""

import re

from .growing import screenful_start

_FENCE = re.compile(r"( *(?:[-*+] +|\d{1,9}[.)] +)?)(`{3,}(?!.*`)|~{3,})(.{0,40})")
_TABLE_RULE = re.compile(r"(?=.*\|)(?=.*-)[ |:-]+")
_LONGEST_OPENING = 2000


class Window:
    """A preview only: it follows fences and tables line by line, without the parser."""

    def __init__(self, text: str = "") -> None:
        self._pieces = [text]
        self._opening = ""
        """What began the fence or table that the window starts in."""
        self._fence = ""
        self._previous_line = ""

    def append(self, delta: str) -> None:
        self._pieces.append(delta)

    def source(self, height: int, width: int) -> str:
        text = "".join(self._pieces)
        start = screenful_start(text, height, width)
        for line in text[:start].split("\n")[:-1]:
            self._pass(line[:_LONGEST_OPENING])
        self._pieces = [text := text[start:]]
        return self._opening + text

    def _pass(self, line: str) -> None:
        if self._fence:
            if line.strip().startswith(self._fence) and not line.strip().strip(self._fence[0]):
                self._fence = self._opening = ""
        elif fence := _FENCE.match(line):
            self._fence = fence[2]
            # A fence indented by four or more is one only inside a list.
            indent = min(len(fence[1]), 16)
            self._opening = f"{'- ' * (indent // 2) if indent > 3 else ' ' * indent}{fence[2]}{fence[3]}\n"
        elif not line.strip():
            self._opening = ""
        elif not self._opening and _TABLE_RULE.fullmatch(line):
            self._opening = f"{self._previous_line}\n{line}\n"
        self._previous_line = line
