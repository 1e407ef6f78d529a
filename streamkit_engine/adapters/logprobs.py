"""Lay a provider's tokens over the text that they wrote.

The two rarely differ, but they do: a token may be half a character, come before its text, lose a leading
space, or be a stop sequence that is never shown. The rule is that the tokens given out spell their stretch of
the text exactly, so that whatever cuts the text can cut them too. A token that wrote no text is left out.
"""

import codecs
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import Any

from msgspec.structs import replace

from ..chunks import Chunk, Logprob, Logprobs, TopLogprob
from ..runtime.json import encodable

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold
# How far to look for the place where tokens and text agree again.
_TOKENS_AHEAD = 8
_CHARACTERS_AHEAD = 32


def logprob(token: Any, value: Any, rivals: Iterable[tuple[Any, Any]] = ()) -> Logprob:
    """An entry, from fields that may be null."""
    top = [TopLogprob(encodable(str(text or "")), _number(chance)) for text, chance in rivals]
    return Logprob(encodable(str(token or "")), _number(value), top)


def _number(value: Any) -> float:
    return float(value) if isinstance(value, int | float) and _IMPOSSIBLE < value < 1 else _IMPOSSIBLE


class Speller:
    """Takes text and tokens, each in order, and gives `Logprobs` for as far as it has both."""

    __slots__ = ("_spelt", "_text", "_tokens", "_utf8")

    def __init__(self) -> None:
        self._text = ""
        self._spelt = 0  # how much of `_text` has been dealt with
        self._tokens: deque[Logprob] = deque()
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def add_text(self, text: str) -> None:
        self._text, self._spelt = self._text[self._spelt :] + text, 0

    def add_tokens(self, tokens: Iterable[Logprob]) -> None:
        self._tokens += tokens

    def add_openai(self, entries: Iterable[dict[str, Any]]) -> None:
        """Entries in OpenAI's shape, whose `bytes` say which token completes a character."""
        for entry in entries:
            token = self._utf8.decode(bytes(entry["bytes"])) if entry.get("bytes") else entry.get("token")
            rivals = ((each.get("token"), each.get("logprob")) for each in entry.get("top_logprobs") or ())
            self._tokens.append(logprob(token, entry.get("logprob"), rivals))

    def spell(self, out: list[Chunk], shown: int | None = None) -> None:
        """Call it once the text is in `out`. With `shown`, only so many of its last characters are."""
        if not self._text.isascii():
            if "\ud800" <= self._text[-1] <= "\udbff":
                return  # the other half of the pair is still to come
            self._text = encodable(self._text)
        self._skip_what_came_before()
        run: list[Logprob] = []
        while self._tokens and self._left:
            token = self._tokens[0].token
            if self._text.startswith(token, self._spelt):
                self._spelt += len(token)
                run.append(self._tokens.popleft())
            elif self._left < len(token) and token.startswith(self._text[self._spelt :]):
                break
            else:
                self._realign(run, out, shown)
        self._give(run, out, shown)
        if not self._tokens:  # or a server that stops sending tokens would pile its text up here
            self._spelt = len(self._text)

    @property
    def _left(self) -> int:
        return len(self._text) - self._spelt

    def _skip_what_came_before(self) -> None:
        """Earlier text may have had no tokens, and those of a whole reply may begin with its thinking."""
        text, spelt = self._text[self._spelt :], "".join([entry.token for entry in self._tokens])
        if spelt and text.endswith(spelt):
            self._spelt = len(self._text) - len(spelt)
        elif text in spelt and not spelt.startswith(text):
            self._tokens = deque(_without_first(spelt.rindex(text), list(self._tokens)))

    def _realign(self, run: list[Logprob], out: list[Chunk], shown: int | None) -> None:
        """The next token is not the next text. Those before the next that is found share the text between."""
        strays, end = self._next_agreement()
        between = self._text[self._spelt : end]
        entries = [self._tokens.popleft() for _ in range(strays)]
        if not entries:
            self._give(run, out, shown)
            run.clear()
        elif between:
            run += [
                *(replace(entry, token="") for entry in entries[:-1]),
                replace(entries[-1], token=between),
            ]
        self._spelt = end

    def _next_agreement(self) -> tuple[int, int]:
        """How many tokens come before it, and where in the text it is."""
        for strays, entry in enumerate(islice(self._tokens, _TOKENS_AHEAD)):
            reach = self._spelt + _CHARACTERS_AHEAD + len(entry.token)
            at = self._text.find(entry.token, self._spelt, reach) if entry.token else -1
            if at >= 0:
                return strays, at
        return (1, self._spelt) if len(self._tokens) > _TOKENS_AHEAD else (len(self._tokens), len(self._text))

    def _give(self, run: list[Logprob], out: list[Chunk], shown: int | None) -> None:
        if shown is not None:
            run = _without_first(sum(len(entry.token) for entry in run) + self._left - shown, run)
        if run:
            out.append(Logprobs(run[:], self._left))


def _without_first(characters: int, tokens: list[Logprob]) -> list[Logprob]:
    for at, entry in enumerate(tokens):
        if characters <= 0:
            return tokens[at:]
        if characters < len(entry.token):
            return [replace(entry, token=entry.token[characters:]), *tokens[at + 1 :]]
        characters -= len(entry.token)
    return []
