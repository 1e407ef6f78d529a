"""What to ask: prompts and replies of chosen lengths, made without a tokenizer.

The prompts are common four-letter words, which a tokenizer takes at an even rate. So two requests of
different lengths, and the input tokens that the server reports for them, tell how many words give any length.
"""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, Self

import msgspec

from ..errors import ConfigError
from ..providers import Client
from ..queue import open_stream

Prompt = tuple[str | list[dict[str, Any]], dict[str, Any]]
"""A text or messages, and the request's parameters."""

MOST_TOKENS = 10_000_000

_PROSE = """area army baby back ball band bank base bill body book call card care case city club cost date
deal door duty east edge face fact farm fear file film fire fish food foot form fund game girl goal gold hair
half hall hand head help hill home hope hour idea kind king lady land life line list look loss love mark mind
move name need news note page pain pair park part past path plan play post race rain rate rest rise risk
road rock role room rule sale seat shop show side sign site size skin song sort star step task team term test
text time tour town tree turn type unit user view wall week west wife wind wine wood word work year"""
_WORDS = [f" {word}" for word in _PROSE.split()]
_WORD_LENGTH = 5
_TAG_WORDS = 6  # drawn afresh for each request, so that a cache can answer nothing from there on
_SPARE_WORDS = 10_000
_INSTRUCTION = "\nWrite a very long story."
_SHORT_PROMPT = "Request {tag:08x}. Write a few paragraphs about the sea."
_CALIBRATION_REPLY = 16  # the fewest tokens that OpenAI's Responses allows
_LENGTH = re.compile(r"(?P<first>\d{1,9})(-(?P<last>\d{1,9})|~(?P<deviation>\d{1,9}))?")


@dataclass(frozen=True)
class Length:
    """A number of tokens: drawn evenly from `low` to `high` or, with a `deviation`, from a bell curve."""

    low: int
    high: int
    deviation: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """From `1000`, `500-1500` or `1000~200`."""
        parts = _LENGTH.fullmatch(text)
        if parts:
            low = int(parts["first"])
            high, deviation = int(parts["last"] or low), int(parts["deviation"] or 0)
            if 0 < low <= high <= MOST_TOKENS - 4 * deviation:
                return cls(low, high, deviation or None)
        raise ConfigError(f"a length is N, LOW-HIGH or MEAN~DEVIATION, from 1 to {MOST_TOKENS:,}; not {text}")

    def __str__(self) -> str:
        if self.deviation:
            return f"{self.low}~{self.deviation}"
        return str(self.low) if self.low == self.high else f"{self.low}-{self.high}"

    @property
    def longest(self) -> int:
        return self.high + 4 * (self.deviation or 0)

    def draw(self, chance: Random) -> int:
        if self.deviation:
            return min(max(1, round(chance.gauss(self.low, self.deviation))), self.longest)
        return chance.randint(self.low, self.high)


class Calibration(msgspec.Struct, frozen=True):
    """A prompt of n words has `overhead + n * tokens_per_word` tokens, with the chat template's own."""

    tokens_per_word: float = 1.0
    overhead: float = 0.0
    measured: bool = False
    """If not, the server reported no usable counts, and a word is taken for a token."""

    def words_for(self, tokens: int) -> int:
        return max(_TAG_WORDS, round((tokens - self.overhead) / self.tokens_per_word))


@dataclass(frozen=True)
class Workload:
    """The requests of a benchmark. They depend on nothing but these fields and the level."""

    seed: int
    params: dict[str, Any] = field(default_factory=dict)
    rows: Sequence[Prompt] = ()
    """To cycle through, in place of made-up prompts. Each has all of its own parameters."""
    input_tokens: Length | None = None
    output_tokens: Length | None = None
    shared_prefix: float = 0.0
    """The share of each made-up prompt that is the start of one text, common to all."""

    def requests(self, label: str, calibration: Calibration | None, skip: int = 0) -> Iterator["Request"]:
        """Endless. Each `label` gives other prompts. Of `rows`, the first `skip` have been used."""
        # Apart from the words, so that endpoints with different tokenizers are asked for the same lengths.
        lengths = Random(f"{self.seed} {label} lengths")
        chance = Random(f"{self.seed} {label} words")
        writer = None
        if self.input_tokens and calibration:
            writer = _Writer(self.seed, calibration.words_for(self.input_tokens.longest))

        def request(number: int) -> Request:
            input_tokens = self.input_tokens.draw(lengths) if self.input_tokens else None
            output_tokens = self.output_tokens.draw(lengths) if self.output_tokens else None
            turns: str | list[dict[str, Any]]
            params = self.params
            if self.rows:
                turns, params = self.rows[number % len(self.rows)]
            elif writer and calibration and input_tokens:
                shared = round(input_tokens * self.shared_prefix / calibration.tokens_per_word)
                turns = writer.prompt(calibration.words_for(input_tokens), shared, chance)
            else:
                turns = _SHORT_PROMPT.format(tag=chance.getrandbits(32))
            if output_tokens:
                params = {**params, "max_tokens": output_tokens}
            return Request(turns, params, input_tokens, output_tokens)

        return map(request, itertools.count(skip))

    async def calibrate(self, llm: Client) -> Calibration | None:
        """Makes two requests, if `input_tokens` is set. Their errors are left for the benchmark to meet."""
        if not self.input_tokens:
            return None
        few, many = _TAG_WORDS, min(max(self.input_tokens.high // 2, 4 * _TAG_WORDS), 1000)
        writer, chance = _Writer(self.seed, many), Random(os.urandom(8))  # never cached, even with a seed
        counts = []
        for words in few, many:
            source = llm.source(
                writer.prompt(words, 0, chance), **self.params | {"max_tokens": _CALIBRATION_REPLY}
            )
            async with open_stream(source) as stream:
                await stream.wait()
            if stream.error:
                return Calibration()
            counts.append(stream.history[-1].usage.input_tokens)
        tokens_per_word = (counts[1] - counts[0]) / (many - few)
        if tokens_per_word < 0.5:  # no tokenizer joins words like that
            return Calibration()
        return Calibration(tokens_per_word, counts[0] - few * tokens_per_word, measured=True)


class Request(msgspec.Struct, frozen=True, gc=False):
    """One request, and the lengths that were drawn for it."""

    turns: str | list[dict[str, Any]]
    params: dict[str, Any]
    input_tokens: int | None = None
    output_tokens: int | None = None


class _Writer:
    """Prompts are slices of one text, since drawing each word would hold up the timing of other requests."""

    def __init__(self, seed: int, most_words: int) -> None:
        self._text = "".join(Random(f"{seed} text").choices(_WORDS, k=most_words + _SPARE_WORDS))

    def prompt(self, words: int, shared: int, chance: Random) -> str:
        shared = min(shared, words - _TAG_WORDS)
        tag = "".join(chance.choices(_WORDS, k=_TAG_WORDS))
        start = shared + chance.randrange(_SPARE_WORDS)
        own = self._slice(start, words - shared - _TAG_WORDS)
        return f"Notes:{self._slice(0, shared)}{tag}{own}{_INSTRUCTION}"

    def _slice(self, start: int, words: int) -> str:
        return self._text[start * _WORD_LENGTH : (start + words) * _WORD_LENGTH]
