"""What the simulated model says, token by token."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from .conversation import Refusal, Reply, Request, ToolCall
from .options import Options
from .seeding import seeded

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
    """Made-up words. The one thing that the model understands is a request to count from A to B."""
    if counting := _COUNTING.search(prompt[:200]):
        numbers = range(int(counting[1]), int(counting[2]) + 1)
        return re.findall(r" ?\d+|,", ", ".join(map(str, numbers)))
    return words(options.tokens, options.seed, prompt)


def generate(options: Options, request: Request, id: str) -> Generation:
    """The right reply to `request`. Its calls have ids only where a script chose them."""
    generation = _whole_reply(options, request, id)
    generation.input_tokens = sum(len(turn.text) // 4 + 4 for turn in request.messages)
    prefix, echo = request.prefix, False
    if prefix is not None:
        generation.input_tokens += len(prefix) // 4
        if request.told_to_continue:
            _skip(generation, len(prefix) - len("".join(_tokenize(prefix)[-_OVERLAP_WORDS:])))
        elif options.prefill == "refuse":
            raise Refusal(400, "This model does not support assistant message prefill.")
        elif options.prefill != "ignore":
            _skip(generation, _already_said(prefix, "".join(generation.text), request.prompt))
            echo = options.prefill == "echo"
    if request.max_tokens is not None and generation.deltas > request.max_tokens:
        _truncate(generation, request.max_tokens)
    generation.output_tokens = generation.deltas
    if echo and prefix:
        generation.text[:0] = _tokenize(prefix)
    return generation


def _already_said(prefix: str, whole: str, prompt: str) -> int:
    """How much of the answer a prefill stands for. Counting goes on from its last number."""
    said = re.search(r"\d+,?\s*$", prefix[-20:])
    if said and _COUNTING.search(prompt[:200]) and (found := re.search(rf"\b{said[0]}", whole)):
        return found.end()
    return len(prefix)


def _whole_reply(options: Options, request: Request, id: str) -> Generation:
    prompt = request.prompt
    if request.is_probe:
        return Generation(id, [], answer(options, prompt))
    reasoning = []
    if options.reasoning_tokens:
        reasoning = words(options.reasoning_tokens, options.seed, "reasoning", prompt, request.step)
    reply = options.reply(request) if options.reply else None
    if reply is None and request.tools and request.step < options.tool_steps:
        name, schema = next(iter(request.tools.items()))
        schema = {"type": "object", **(schema or {})}
        reply = Reply(tool_calls=[ToolCall(name, _example(schema, schema, prompt, request.step))])
    if reply is None:
        return Generation(id, reasoning, answer(options, prompt))
    if isinstance(reply, str):
        reply = Reply(reply)
    calls = [Call(call.id or "", call.name, _fragments(call.args)) for call in reply.tool_calls]
    finish_reason = reply.finish_reason or ("tool_calls" if calls else "stop")
    return Generation(
        id, _tokenize(reply.reasoning) or reasoning, _tokenize(reply.text), calls, finish_reason
    )


def _example(schema: Any, root: dict[str, Any], prompt: str, step: int, depth: int = 0) -> Any:
    """A value that fits `schema` and tells which prompt and step it belongs to."""
    if not isinstance(schema, dict) or depth > 8:
        return None

    def inner(part: Any) -> Any:
        return _example(part, root, prompt, step, depth + 1)

    if "$ref" in schema:
        return inner(root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2]))
    if schema.get("enum"):
        return schema["enum"][0]
    if schema.get("anyOf"):
        return inner(next((part for part in schema["anyOf"] if part != {"type": "null"}), None))
    kind = schema.get("type", "string")
    match (kind if isinstance(kind, str) else kind[0]).lower():
        case "object":
            return {name: inner(part) for name, part in schema.get("properties", {}).items()}
        case "array":
            return [inner(schema.get("items", {}))]
        case "integer" | "number":
            return 12500 + step
        case "boolean":
            return True
    return f"{prompt}/{step}"


def _tokenize(text: str) -> list[str]:
    return re.findall(r" ?\S+|\s", text)


def _fragments(args: Any) -> list[str]:
    """The last fragment is short, so that losing it leaves a plausible wrong value: 125 for 12500."""
    text = args if isinstance(args, str) else json.dumps(args, ensure_ascii=False, separators=(",", ":"))
    head, tail = text[:-3], text[-3:]
    return [*(head[at : at + _FRAGMENT_LENGTH] for at in range(0, len(head), _FRAGMENT_LENGTH)), tail]


def _skip(generation: Generation, characters: int) -> None:
    tokens = generation.text
    generation.reasoning, generation.text = [], []
    for index, token in enumerate(tokens):
        if characters < len(token):
            generation.text = [token[characters:], *tokens[index + 1 :]]
            return
        characters -= len(token)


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
