"""What the simulated model says, token by token."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from .conversation import EMPTY_TURN, Refusal, Reply, Request, ToolCall
from .options import MAX_TOKENS, Options
from .schemas import Inventor, TellingInventor
from .seeding import seeded

CHARACTERS_PER_TOKEN = 4
"""Of input."""

_COUNTING = re.compile(r"\bcount from (\d{1,4}) (?:up )?to (\d{1,4})\b", re.IGNORECASE)

_PROSE = """the a of and to in that with for over under near before after while every some each this river
stone light morning harbour window garden signal letter engine winter market bridge forest lantern paper
mountain station thread island copper shadow valley compass orchard carries follows opens turns finds keeps
crosses gathers measures remembers waits builds answers quiet bright narrow distant patient early golden
steady slowly again always almost together café naïve Zürich señal 東京 река λόγος"""
_WORDS = [f" {word}" for word in _PROSE.split()]
_VOCABULARY = [*_WORDS, ",", ",", ".", ".", " ", "\n", "\n\n"]
_OVERLAP_WORDS = 4
_FRAGMENT_LENGTH = 8


@dataclass
class Call:
    id: str
    name: str
    fragments: list[str]

    @property
    def arguments(self) -> str:
        return "".join(self.fragments)


@dataclass
class Generation:
    """One attempt's reply. Each string in `reasoning`, `text` and a call's fragments is one delta."""

    id: str
    reasoning: list[str]
    text: list[str]
    calls: list[Call] = field(default_factory=list)
    finish_reason: str = "stop"
    input_tokens: int = 0
    cached_tokens: int = 0
    """Part of `input_tokens`."""
    output_tokens: int = 0
    skipped: int = 0
    """Leading deltas left out because the client has them already."""
    quirks: frozenset[str] = frozenset()

    @property
    def deltas(self) -> int:
        return len(self.reasoning) + len(self.text) + sum(len(call.fragments) for call in self.calls)


def words(count: int, *seed: object) -> list[str]:
    """Tokens that neither start nor end with whitespace. Three or more always include an emoji."""
    chance = seeded(*seed)
    tokens = chance.choices(_VOCABULARY, k=count)
    if count > 2:
        tokens[chance.randrange(1, count - 1)] = " 🌊"
    if count:
        tokens[-1] = chance.choice(_WORDS)
        tokens[0] = chance.choice(_WORDS).strip().capitalize()
    return tokens


def answer(options: Options, prompt: str) -> list[str]:
    """Made-up words, unless the prompt asks to count."""
    return _counting(prompt) or words(options.tokens, options.seed, prompt)


def answer_fitting(options: Options, prompt: str, schema: Any) -> list[str]:
    """Made-up JSON, if there is a schema."""
    return (
        answer(options, prompt) if schema is None else _as_json(_inventor(options, prompt, schema).invent())
    )


def _counting(prompt: str) -> list[str]:
    """The one thing that the model understands is a request to count from A to B."""
    asked = _COUNTING.search(prompt, 0, 200)
    if not asked:
        return []
    return re.findall(r" ?\d+|,", ", ".join(map(str, range(int(asked[1]), int(asked[2]) + 1))))


def _inventor(options: Options, prompt: str, schema: Any) -> Inventor:
    return Inventor(schema, seeded(options.seed, prompt), _PROSE.split())


def _as_json(value: Any) -> list[str]:
    return _tokenize(json.dumps(value, ensure_ascii=False))


def _usual_text(options: Options, request: Request) -> list[str]:
    prompt, rate = request.prompt, options.invalid_output_rate
    if (
        request.schema is None
        or not rate
        or seeded(options.seed, "invalid", prompt, request.attempt).random() >= rate
    ):
        return answer_fitting(options, prompt, request.schema)
    inventor = _inventor(options, prompt, request.schema)
    value, required = inventor.invent(), inventor.required()
    if isinstance(value, dict) and required and required[0] in value:
        del value[required[0]]
        return _as_json(value)
    return words(options.tokens, options.seed, prompt)


def generate(options: Options, request: Request, id: str) -> Generation:
    """The right reply to `request`. Its calls have ids only where a script chose them."""
    generation = _whole_reply(options, request, id)
    generation.input_tokens = sum(len(turn.text) // CHARACTERS_PER_TOKEN + 4 for turn in request.messages)
    echo = False
    if request.prefix is not None or request.reasoning_prefix:
        partial = (request.reasoning_prefix or "") + (request.prefix or "")
        generation.input_tokens += len(partial) // CHARACTERS_PER_TOKEN
        echo = _go_on(generation, options, request) == "echo"
    if request.max_tokens and request.body.get("ignore_eos"):  # as vLLM and llama.cpp do
        generation.text += [" on"] * (min(request.max_tokens, MAX_TOKENS) + 1 - generation.deltas)
    if request.max_tokens is not None and generation.deltas > request.max_tokens:
        _truncate(generation, request.max_tokens)
    generation.output_tokens = generation.deltas
    if echo:
        generation.text[:0] = _tokenize(request.prefix or "")
        if options.reasoning_prefill == "echo":
            generation.reasoning[:0] = _tokenize(request.reasoning_prefix or "")
    return generation


def _go_on(generation: Generation, options: Options, request: Request) -> str:
    """Leave out what the request has already said. Returns the mode that applied."""
    prefix, thought = request.prefix, request.reasoning_prefix
    if request.told_to_continue and prefix is not None:
        overlap = "".join(_tokenize(prefix)[-_OVERLAP_WORDS:])
        generation.reasoning, generation.text = [], _without(generation.text, len(prefix) - len(overlap))
        return "continue"
    mode = options.reasoning_prefill if thought and options.reasoning_prefill != "refuse" else options.prefill
    if prefix is None and options.reasoning_prefill == "refuse":
        raise Refusal(400, EMPTY_TURN)
    if mode == "refuse":
        raise Refusal(400, "This model does not support assistant message prefill.")
    if mode == "ignore":
        return mode
    if prefix is None and mode != "close":
        generation.reasoning = _rest(generation.reasoning, thought or "", request.prompt)
    else:
        generation.reasoning, generation.text = [], _rest(generation.text, prefix or "", request.prompt)
    return mode


def _rest(tokens: list[str], prefix: str, prompt: str) -> list[str]:
    """What follows a prefill. Counting goes on from its last number."""
    last_number = re.search(r"\d+,?\s*$", prefix[-20:])
    found = last_number and _counting(prompt) and re.search(rf"\b{last_number[0]}", "".join(tokens))
    return _without(tokens, found.end() if found else len(prefix))


def _whole_reply(options: Options, request: Request, id: str) -> Generation:
    prompt, reasoning = request.prompt, []
    if options.reasoning_prefill != "refuse" and (options.reasoning_tokens or request.reasoning_prefix):
        reasoning = _counting(prompt)
    if request.is_probe:
        return Generation(id, reasoning, answer_fitting(options, prompt, request.schema))
    if options.reasoning_tokens and not reasoning:
        reasoning = words(options.reasoning_tokens, options.seed, "reasoning", prompt, request.step)
    reply = options.reply(request) if options.reply else None
    if reply is None and request.tools:
        reply = _usual_call(options, request)
    if reply is None:
        return Generation(id, reasoning, _usual_text(options, request))
    if isinstance(reply, str):
        reply = Reply(reply)
    calls = [Call(call.id or "", call.name, _fragments(call.args)) for call in reply.tool_calls]
    finish_reason = reply.finish_reason or ("tool_calls" if calls else "stop")
    return Generation(
        id, _tokenize(reply.reasoning) or reasoning, _tokenize(reply.text), calls, finish_reason
    )


def _usual_call(options: Options, request: Request) -> Reply | None:
    choice = request.tool_choice
    if choice == "none" or (choice == "auto" and request.step >= options.tool_steps):
        return None
    name = next(iter(request.tools)) if choice in ("auto", "required") else choice
    if name not in request.tools:
        raise Refusal(400, f"tool_choice names {name!r}, which is not among the tools.")
    schema = {"type": "object", **(request.tools[name] or {})}
    return Reply(tool_calls=[ToolCall(name, TellingInventor(schema, request.prompt, request.step).invent())])


def _tokenize(text: str) -> list[str]:
    return re.findall(r" ?\S+|\s", text)


def _fragments(args: Any) -> list[str]:
    """The last fragment is short, so that losing it leaves a plausible wrong value: 125 for 12500."""
    text = args if isinstance(args, str) else json.dumps(args, ensure_ascii=False, separators=(",", ":"))
    head, tail = text[:-3], text[-3:]
    return [*(head[at : at + _FRAGMENT_LENGTH] for at in range(0, len(head), _FRAGMENT_LENGTH)), tail]


def _without(tokens: list[str], characters: int) -> list[str]:
    for index, token in enumerate(tokens):
        if characters < len(token):
            return [token[characters:], *tokens[index + 1 :]]
        characters -= len(token)
    return []


def _truncate(generation: Generation, budget: int) -> None:
    for tokens in (generation.reasoning, generation.text, *(call.fragments for call in generation.calls)):
        del tokens[budget:]
        budget -= len(tokens)
    generation.calls = [call for call in generation.calls if call.fragments]
    generation.finish_reason = "length"


def reword(generation: Generation, cut: int) -> None:
    """Make the second half of the text that is sent before `cut` differ from the right answer."""
    sent = cut - len(generation.reasoning)
    for index in range(max(0, sent // 2), min(sent, len(generation.text))):
        generation.text[index] = " rather" if generation.text[index] == " instead" else " instead"


def run_on(generation: Generation) -> None:
    """Go on past the end of the right answer."""
    generation.text += [" and", " then", " some", " more"]


def split_surrogates(tokens: list[str]) -> list[str]:
    """End a delta in the middle of each character that UTF-16 writes as a pair."""

    def halves(match: re.Match[str]) -> str:
        high, low = divmod(ord(match[0]) - 0x10000, 0x400)
        return chr(0xD800 + high) + chr(0xDC00 + low)

    paired = (re.sub("[\U00010000-\U0010ffff]", halves, token) for token in tokens)
    return [part for token in paired for part in re.split("(?<=[\ud800-\udbff])", token) if part]
