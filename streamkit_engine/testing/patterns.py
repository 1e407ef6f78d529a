"""Make up a text that a regular expression matches, from the tree that Python's own parser makes of it."""

import random
import re
import string
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

_ALPHABETS = (string.ascii_letters + string.digits, "".join(map(chr, range(0x20, 0xD800))))
_TRIES = 200
_LONGEST = 10_000


def text_matching(pattern: str, shortest: int, longest: int, chance: random.Random) -> str:
    """Lookarounds and lengths are met by trying again. Raises `ValueError` if that does not help."""
    try:
        tree, compiled = _parser.parse(pattern), re.compile(pattern)
    except re.error as error:
        raise ValueError(f"the pattern {pattern} cannot be read: {error}") from None
    for _ in range(_TRIES):
        text = _spell(tree, chance, max(shortest, 3))
        if shortest <= len(text) <= longest and compiled.search(text):
            return text
    raise ValueError(f"no text was found for the pattern {pattern}")


def _spell(tree: Any, chance: random.Random, most_extra: int) -> str:
    text = ""
    for operator, argument in tree:
        match operator.name:
            case "LITERAL":
                text += chr(argument)
            case "IN" | "ANY" | "NOT_LITERAL":
                one = _compiler.compile(_parser.SubPattern(_parser.State(), [(operator, argument)]))
                text += chance.choice(one.findall(_ALPHABETS[0]) or one.findall(_ALPHABETS[1]))
            case "BRANCH":
                text += _spell(chance.choice(argument[1]), chance, most_extra)
            case "SUBPATTERN":
                text += _spell(argument[-1], chance, most_extra)
            case "MAX_REPEAT" | "MIN_REPEAT":
                fewest, most, repeated = argument
                for _ in range(chance.randint(fewest, min(most, fewest + most_extra))):
                    text += _spell(repeated, chance, most_extra)
                    if len(text) > _LONGEST:
                        raise ValueError("the text for a pattern would be too long")
    return text
