"""Untrusted text, made safe to show."""

import re

_ACTIVE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_STAND_INS = {chr(code): chr(0x2400 + code) for code in range(32)} | {
    "\r": "",
    "\x7f": "\N{SYMBOL FOR DELETE}",
    "\u2028": " ",
    "\u2029": " ",
}


def inert(text: str) -> str:
    """`text` with nothing in it that a terminal would obey. Tabs and line feeds stay.

    Control characters, bidirectional overrides and lone surrogates become visible marks, one character
    at a time, so a stream can be cleaned piece by piece. Square brackets are left alone: hand the result
    to rich inside a `Text`, never as a `str`, which rich reads as markup.
    """
    return _ACTIVE.sub(lambda found: _STAND_INS.get(found[0], "\ufffd"), text)


def one_line(text: str) -> str:
    return inert(" ".join(text.split()))
