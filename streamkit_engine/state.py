"""The one reducer: chunks in; text, reasoning, tool calls and usage out."""

import re
from bisect import bisect_left
from collections.abc import Iterable
from enum import StrEnum
from itertools import takewhile
from typing import Any

import msgspec

from .chunks import (
    NO_USAGE,
    Approval,
    Chunk,
    Citation,
    Diff,
    Done,
    Error,
    Logprob,
    Logprobs,
    Reasoning,
    Rewind,
    Text,
    ToolCallDelta,
    ToolCallReady,
    ToolCallStart,
    ToolProgress,
    ToolResult,
    Usage,
)
from .messages import Message, ToolCall, ToolStatus

_FOLD_AT = 40  # a short string costs some 50 bytes, so deltas are folded into blocks
_KEPT_APART = 8
_CHARS_PER_TOKEN = 4
# An inline image is billed by its area, at a small fraction of its base64 length.
_INLINE_DATA = re.compile(r"data:[^ ]{,100};base64,|[\w+/-]{200}", re.ASCII)
_IMAGE_CHARACTERS = 4000


class Status(StrEnum):
    """Where a stream stands. It compares equal to its lower-case name."""

    PENDING = "pending"
    """No request has been sent yet."""
    STREAMING = "streaming"
    RETRYING = "retrying"
    """An attempt has failed, and the next has not begun."""
    DONE = "done"
    ERROR = "error"
    ABORTED = "aborted"

    @property
    def finished(self) -> bool:
        """The stream is done, has failed or was aborted."""
        return self in ("done", "error", "aborted")


def estimate_tokens(deltas: int, characters: int) -> int:
    """The tokens in some output. Most endpoints send one a delta; longer deltas are measured by length."""
    return deltas if characters <= deltas * 2 * _CHARS_PER_TOKEN else characters // _CHARS_PER_TOKEN


def prompt_tokens(prompt: Any) -> int:
    """An estimate of the tokens in a prompt: text, messages, or the JSON data of a request."""
    return estimate_tokens(0, _characters_in(prompt))


def _characters_in(value: Any) -> int:
    if isinstance(value, str):
        is_image = len(value) > _IMAGE_CHARACTERS and _INLINE_DATA.match(value)
        return _IMAGE_CHARACTERS if is_image else len(value)
    if isinstance(value, dict):
        value = value.values()
    elif isinstance(value, msgspec.Struct):
        value = msgspec.structs.astuple(value)
    elif not isinstance(value, (list, tuple)):
        return 0
    characters = 0
    for part in value:  # it runs for every request, so the usual parts cost no call
        if type(part) is str and len(part) <= _IMAGE_CHARACTERS:
            characters += len(part)
        elif part is not None and (type(part) is not list or part):
            characters += _characters_in(part)
    return characters


class _Deltas:
    """A text that grows by small pieces."""

    __slots__ = ("_blocks", "_folded", "_folded_length", "recent")

    def __init__(self) -> None:
        self.recent: list[str] = []
        self._blocks: list[str] = []
        self._folded = self._folded_length = 0

    @property
    def count(self) -> int:
        return self._folded + len(self.recent)

    @count.setter
    def count(self, count: int) -> None:
        self._folded = count - len(self.recent)

    @property
    def tokens(self) -> int:
        blank = sum(1 for _ in takewhile(str.isspace, reversed(self.recent)))
        return estimate_tokens(self.count - blank, len(self))

    def __len__(self) -> int:
        return self._folded_length + sum(map(len, self.recent))

    def __bool__(self) -> bool:
        return self._folded_length > 0 or any(self.recent)

    def __str__(self) -> str:
        if len(self._blocks) > 1:
            self._blocks = ["".join(self._blocks)]
        return "".join(self._blocks + self.recent)

    def fold(self) -> None:
        older = self.recent[:-_KEPT_APART]
        self._blocks.append("".join(older))
        self._folded += len(older)
        self._folded_length += len(self._blocks[-1])
        del self.recent[:-_KEPT_APART]

    def tail(self, length: int) -> str:
        found = "".join(self.recent)
        for block in reversed(self._blocks):
            if len(found) >= length:
                break
            found = block[-length:] + found
        return found[-length:]

    def replace(self, text: str) -> None:
        if text != (old := str(self)):
            self._folded = self.count * len(text) // max(len(old), 1)
            self._blocks, self._folded_length = [text], len(text)
            self.recent.clear()


class _Tokens:
    """The tokens that spell a text, or stretches of it. They are in order, and none reaches past its end."""

    __slots__ = ("_starts", "entries")

    def __init__(self) -> None:
        self.entries: list[Logprob] = []
        self._starts: list[int] = []

    def add(self, chunk: Logprobs, text_length: int) -> None:
        start = text_length - chunk.before_end - sum(len(entry.token) for entry in chunk.tokens)
        if start < 0 or chunk.before_end < 0:
            return  # they are not of this text
        self.cut(start)
        for entry in chunk.tokens:
            self.entries.append(entry)
            self._starts.append(start)
            start += len(entry.token)

    def cut(self, length: int) -> None:
        """Keep those of the first `length` characters. One that the cut goes through keeps its start."""
        kept = bisect_left(self._starts, length)
        del self.entries[kept:], self._starts[kept:]
        if kept and len(self.entries[-1].token) > length - self._starts[-1]:
            last = self.entries[-1]
            self.entries[-1] = msgspec.structs.replace(last, token=last.token[: length - self._starts[-1]])

    def replay(self, text_length: int) -> list[Logprobs]:
        """A chunk for each unbroken stretch."""
        stretches: list[list[Logprob]] = []
        ends: list[int] = []
        for entry, start in zip(self.entries, self._starts, strict=True):
            if not ends or ends[-1] != start:
                stretches.append([])
                ends.append(start)
            stretches[-1].append(entry)
            ends[-1] += len(entry.token)
        return [Logprobs(each, text_length - end) for each, end in zip(stretches, ends, strict=True)]


class StreamState:
    """What a consumer holds after applying a stream's chunks in order."""

    __slots__ = (
        "_arguments",
        "_calls",
        "_reasoning",
        "_text",
        "_thought",
        "_tokens",
        "attachments",
        "done",
        "error",
        "usage",
    )

    def __init__(self, chunks: Iterable[Chunk] = ()) -> None:
        self._text = _Deltas()
        self._reasoning = _Deltas()
        # The latest run of reasoning: how many text deltas came before it, and where it starts.
        self._thought = (-1, 0)
        self._tokens: _Tokens | None = None
        self._calls: dict[str, ToolCall] = {}
        self._arguments: dict[str, list[str]] = {}
        self.attachments: list[Approval | Diff | Citation] = []
        self.usage = NO_USAGE
        self.done: Done | None = None
        self.error: Error | None = None
        if chunks:
            self.apply(chunks)

    def apply(self, chunks: Iterable[Chunk]) -> None:
        """Take the stream's next chunks."""
        recent = self._text.recent
        for chunk in chunks:
            if type(chunk) is Text:
                recent.append(chunk.delta)
            else:
                self._apply_other(chunk)
        if len(recent) > _FOLD_AT:
            self._text.fold()

    def _apply_other(self, chunk: Chunk) -> None:
        if type(chunk) is Reasoning:
            if self._thought[0] != self._text.count:
                self._thought = (self._text.count, len(self._reasoning))
            self._reasoning.recent.append(chunk.delta)
            if len(self._reasoning.recent) > _FOLD_AT:
                self._reasoning.fold()
        elif type(chunk) is ToolCallDelta:
            if chunk.id in self._arguments:
                self._arguments[chunk.id].append(chunk.delta)
        elif type(chunk) is Usage:
            self.usage = chunk if self.usage is NO_USAGE else self.usage + chunk
        elif type(chunk) is Done:
            self.done, self.error = chunk, None
        elif type(chunk) is Error:
            self.error = chunk
        elif type(chunk) is Logprobs:
            self._tokens = self._tokens or _Tokens()
            self._tokens.add(chunk, len(self._text))
        elif type(chunk) is Rewind:
            self._rewind(chunk)
        elif isinstance(chunk, Approval | Diff | Citation):
            self.attachments.append(chunk)
        else:
            self._apply_tool(chunk)

    def _apply_tool(self, chunk: Chunk) -> None:
        match chunk:
            case ToolCallStart(id, name, server):
                self._calls[id] = ToolCall(id, name, status=ToolStatus.STREAMING, server=server)
                self._arguments[id] = []
            case ToolCallReady(id, name, args, raw_args, kind):
                call = self._calls.setdefault(id, ToolCall(id, name))
                call.name, call.args, call.raw_args, call.kind = name or call.name, args, raw_args, kind
                call.status = ToolStatus.ERROR if args is None else ToolStatus.PENDING
                self._arguments.pop(id, None)
            case ToolProgress(id) if id in self._calls:
                self._calls[id].status = ToolStatus.EXECUTING
            case ToolResult(id, result, error, elapsed):
                call = self._calls.setdefault(id, ToolCall(id, ""))
                call.result, call.error, call.elapsed = result, error, elapsed
                call.status = ToolStatus.SUCCESS if error is None else ToolStatus.ERROR

    def _rewind(self, to: Rewind) -> None:
        if self._tokens:
            self._tokens.cut(len(to.text) if self.text.startswith(to.text) else 0)
        self._text.replace(to.text)
        self._reasoning.replace(to.reasoning)
        self._thought = (-1, 0)
        standing = set(to.tool_calls)
        self._calls = {id: call for id, call in self._calls.items() if id in standing}
        self._arguments = {id: parts for id, parts in self._arguments.items() if id in standing}
        del self.attachments[to.attachments :]
        self.done = self.error = None

    @property
    def empty(self) -> bool:
        """There is nothing that a rewind could take back."""
        return not (self._calls or self.attachments or self._text or self._reasoning)

    @property
    def text(self) -> str:
        """The answer so far."""
        return str(self._text)

    @property
    def logprobs(self) -> list[Logprob] | None:
        """The tokens of `text`, in order, with their log probabilities. None if the provider sent none."""
        return self._tokens.entries[:] if self._tokens and self._tokens.entries else None

    def tail(self, length: int) -> str:
        """The last `length` characters of the text, without building all of it."""
        return self._text.tail(length)

    @property
    def reasoning(self) -> str:
        """The model's thinking so far."""
        return str(self._reasoning)

    @property
    def finished_reasoning(self) -> str:
        """The reasoning that text has followed."""
        text_before, start = self._thought
        return self.reasoning[:start] if text_before == self._text.count else self.reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Every call, those that the provider runs included."""
        return list(self._calls.values())

    @property
    def sources(self) -> list[dict[str, Any]]:
        """What the answer cites. Each has `url` and `title` where the provider gave them."""
        return [source for chunk in self.attachments if type(chunk) is Citation for source in chunk.sources]

    @property
    def text_deltas(self) -> int:
        """In how many deltas the text came. A journal stores it, since joining chunks loses it."""
        return self._text.count

    @text_deltas.setter
    def text_deltas(self, count: int) -> None:
        if self._thought[0] == self._text.count:
            self._thought = (count, self._thought[1])
        elif self._thought[0] == count:
            self._thought = (-1, 0)
        self._text.count = count

    @property
    def text_tokens(self) -> int:
        """An estimate of the tokens in the text, trailing whitespace aside."""
        return self._text.tokens

    @property
    def reasoning_tokens(self) -> int:
        """The same for the reasoning. What a journal gave back is measured by its length alone."""
        return self._reasoning.tokens

    @property
    def generated_tokens(self) -> int:
        """The output so far: as reported or, while the provider has not said, by estimate."""
        return max(self.usage.output_tokens, self._text.tokens + self._reasoning.tokens)

    def mark(self) -> Rewind:
        """The rewind that would bring a consumer back to this moment."""
        return Rewind(self.text, self.reasoning, tuple(self._calls), len(self.attachments))

    def message(self) -> Message:
        """The assistant's turn, to send back in the next request."""
        return Message(
            "assistant",
            self.text or (self.done and self.done.refusal) or "",
            self.reasoning,
            [call for call in self._calls.values() if not call.server],
            sources=self.sources,
            native=self.done.native if self.done else None,
        )

    def replay(self) -> list[Chunk]:
        """The shortest list of chunks that rebuilds this state."""
        chunks: list[Chunk] = []
        if finished := self.finished_reasoning:
            chunks.append(Reasoning(finished))
        if text := self.text:
            chunks.append(Text(text))
        if self._tokens:
            chunks += self._tokens.replay(len(text))
        if unfinished := self.reasoning[len(finished) :]:
            chunks.append(Reasoning(unfinished))
        for call in self._calls.values():
            chunks += self._replay_call(call)
        chunks += self.attachments
        if self.usage != NO_USAGE:
            chunks.append(self.usage)
        if end := self.done or self.error:
            chunks.append(end)
        return chunks

    def _replay_call(self, call: ToolCall) -> list[Chunk]:
        chunks: list[Chunk] = [ToolCallStart(call.id, call.name, call.server)]
        if call.status is ToolStatus.STREAMING:
            arguments = "".join(self._arguments[call.id])
            return [*chunks, ToolCallDelta(call.id, arguments)] if arguments else chunks
        chunks.append(ToolCallReady(call.id, call.name, call.args, call.raw_args, call.kind))
        if call.status is ToolStatus.EXECUTING:
            chunks.append(ToolProgress(call.id))
        elif call.status is ToolStatus.SUCCESS or call.error is not None:
            chunks.append(ToolResult(call.id, call.result, call.error, call.elapsed))
        return chunks
