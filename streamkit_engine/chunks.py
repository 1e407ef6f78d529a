"""Chunks: what a source yields and a consumer receives.

They are frozen, and their JSON form is tagged by `type`. That form is stored in journals and sent
over HTTP, so a field may be added with a default but never renamed.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import msgspec
from msgspec.structs import astuple

from . import errors


class _Chunk(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True, tag_field="type"):
    pass


class Text(_Chunk, frozen=True, gc=False, tag="text"):
    """More of the answer."""

    delta: str


class Reasoning(_Chunk, frozen=True, gc=False, tag="reasoning"):
    """More of the model's thinking."""

    delta: str


class TopLogprob(msgspec.Struct, frozen=True, gc=False):
    """A token that the model might have chosen, and the natural logarithm of its probability."""

    token: str
    logprob: float


class Logprob(msgspec.Struct, frozen=True, gc=False):
    """A token of the answer, the natural logarithm of its probability, and the likeliest in its place."""

    token: str
    """The text that it wrote. Of several tokens that make one character, the last holds it."""
    logprob: float
    top_logprobs: list[TopLogprob] = []


class Logprobs(_Chunk, frozen=True, tag="logprobs"):
    """The tokens that spell a stretch of the text so far. They replace any others from its start on."""

    tokens: list[Logprob]
    before_end: int = 0
    """How many characters of the text so far follow the stretch."""


class ToolCallStart(_Chunk, frozen=True, tag="tool-call-start"):
    """A tool call begins. With `server`, the provider runs it and the caller must not."""

    id: str
    name: str
    server: bool = False


class ToolCallDelta(_Chunk, frozen=True, gc=False, tag="tool-call-delta"):
    """More of a call's arguments, as unparsed text."""

    id: str
    delta: str


class ToolCallReady(_Chunk, frozen=True, tag="tool-call-ready"):
    """A call's arguments have ended. If they do not parse, `args` is None and `raw_args` holds them."""

    id: str
    name: str
    args: Any
    raw_args: str | None = None
    kind: str | None = None
    """The provider's item type, for a call that is not a plain function call."""


class ToolProgress(_Chunk, frozen=True, tag="tool-progress"):
    """A tool has begun to run, or reports how far it is."""

    id: str
    message: str = ""


class ToolResult(_Chunk, frozen=True, tag="tool-result"):
    """What the call `id` returned, or its `error`."""

    id: str
    result: Any = None
    error: str | None = None
    elapsed: float | None = None
    """Seconds."""


class Approval(_Chunk, frozen=True, tag="approval"):
    """Something waits for a person's yes or no."""

    id: str
    title: str = ""
    call_id: str | None = None


class Diff(_Chunk, frozen=True, tag="diff"):
    """A proposed change to a text."""

    id: str
    original: str | None = None
    modified: str | None = None
    hunks: list[Any] | None = None
    patch: str | None = None


class Citation(_Chunk, frozen=True, tag="citation"):
    """The sources of the answer. Each has `url` and `title` where the provider gave them."""

    sources: list[dict[str, Any]]


class Usage(_Chunk, frozen=True, tag="usage"):
    """Tokens spent. The `Usage` chunks of a stream add up."""

    input_tokens: int = 0
    """As reported, cached tokens included."""
    output_tokens: int = 0
    """As reported, reasoning tokens included."""
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    unreported_tokens: int = 0
    """Estimated output of attempts that were cut before they reported any."""
    wasted_tokens: int = 0
    """Output that was generated and then thrown away by a retry."""
    saved_tokens: int = 0
    """Output that a retry kept by continuing."""
    cache_write_tokens: int = 0
    """The part of the input that was written to the provider's cache, which can cost more."""
    unreported_input_tokens: int = 0
    """Estimated input of attempts that were cut before they reported any."""
    raw: dict[str, Any] | None = None
    """The provider's last usage object."""

    @property
    def total_tokens(self) -> int:
        """Input and output, reported or estimated."""
        return self.input_tokens + self.output_tokens + self.unreported_tokens + self.unreported_input_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return self._combine(operator.add, other, other.raw or self.raw)

    def __sub__(self, other: "Usage") -> "Usage":
        return self._combine(operator.sub, other, None)

    def _combine(self, how: Callable[[Any, Any], Any], other: "Usage", raw: dict[str, Any] | None) -> "Usage":
        fields: list[Any] = [*map(how, astuple(self)[:-1], astuple(other)), raw]
        return Usage(*fields)


NO_USAGE = Usage()


class Rewind(_Chunk, frozen=True, tag="rewind"):
    """A retry took a different path. The fields say what still stands; drop the rest."""

    text: str
    reasoning: str = ""
    tool_calls: tuple[str, ...] = ()
    """The ids of the calls that stand."""
    attachments: int = 0
    """How many of the `Approval`, `Diff` and `Citation` chunks so far stand."""

    def after(self, base: "Rewind") -> "Rewind":
        """The same rewind, for a stream in which `base` came first and stays."""
        return Rewind(
            base.text + self.text,
            base.reasoning + self.reasoning,
            base.tool_calls + self.tool_calls,
            base.attachments + self.attachments,
        )


class Native(msgspec.Struct, frozen=True):
    """A turn in its provider's own words, to be sent back unchanged: signatures, images, server tools."""

    format: str
    """`openai`, `openai-responses`, `anthropic` or `gemini`."""
    content: Any


class Done(_Chunk, frozen=True, tag="done"):
    """The provider said that the answer is finished."""

    finish_reason: str | None = "stop"
    """`stop`, `length`, `tool_calls`, `refusal`, `content_filter`, `pause` or `max_steps`."""
    summary: str | None = None
    raw_finish_reason: str | None = None
    """The provider's own word."""
    refusal: str | None = None
    """The model's own words, where it refused and the format keeps them apart from the text."""
    model: str | None = None
    """The `preset:name` that wrote the answer."""
    stitched: bool = False
    """The model was told to carry on after a cut, so the answer may have a seam."""
    native: Native | None = None
    """Set only where the turn holds more than text and plain tool calls."""
    output: Any = None
    """The JSON data of an agent's validated output."""


class Error(_Chunk, frozen=True, tag="error"):
    """The stream failed. From a source, yielding this equals raising `exception()`."""

    message: str
    kind: str = "ProviderError"
    """The exception's class name."""
    status: int | None = None
    code: str | None = None
    retryable: bool | None = None
    retry_after: float | None = None
    fatal: bool | None = None
    """Set only where it differs from what is usual for the `kind`."""
    param: str | None = None
    """The parameter that the provider refused."""

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """The chunk that stands for an exception."""
        kind = type(error).__name__
        if isinstance(error, errors.StreamError):
            fatal = None if error.fatal == type(error).fatal else error.fatal
            details = error.status, error.code, error.retryable, error.retry_after, fatal, error.param
            return cls(error.message, kind, *details)
        return cls(str(error) or kind, kind)

    def exception(self) -> errors.StreamError:
        """The exception that it stands for: a plain `StreamError` if its `kind` is not one of ours."""
        kind = getattr(errors, self.kind, None)
        if not (isinstance(kind, type) and issubclass(kind, errors.StreamError)):
            kind = errors.StreamError
        return kind(
            self.message,
            status=self.status,
            code=self.code,
            retryable=self.retryable,
            retry_after=self.retry_after,
            fatal=self.fatal,
            param=self.param,
        )


Chunk = (
    Text
    | Reasoning
    | Logprobs
    | ToolCallStart
    | ToolCallDelta
    | ToolCallReady
    | ToolProgress
    | ToolResult
    | Approval
    | Diff
    | Citation
    | Usage
    | Rewind
    | Done
    | Error
)


def join_adjacent(chunks: Sequence[Chunk]) -> list[Chunk]:
    """The same chunks, with each run of `Text` or of `Reasoning` made one."""
    deltas = [chunk.delta for chunk in chunks if type(chunk) is Text]
    if deltas and len(deltas) == len(chunks):  # what nearly every tick holds
        return [Text("".join(deltas))]
    joined: list[Chunk] = []
    deltas = []
    kind: Any = None
    chunk: Any
    for chunk in chunks:
        if type(chunk) is kind:
            deltas.append(chunk.delta)
            continue
        if deltas:
            joined.append(kind("".join(deltas)))
        kind = type(chunk)
        if kind is Text or kind is Reasoning:
            deltas = [chunk.delta]
        else:
            kind, deltas = None, []
            joined.append(chunk)
    if deltas:
        joined.append(kind("".join(deltas)))
    return joined
