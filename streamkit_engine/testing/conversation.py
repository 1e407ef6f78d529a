"""Requests and replies with the wire format taken away, and the rules every provider holds a history to."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

CUT_OFF = "Your last message was cut off"
EMPTY_TURN = "An assistant message must have content or tool calls."


class Refusal(Exception):
    """An error response, which each format words in its own way."""

    def __init__(self, status: int, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool. A string as `args` is sent as it is, so it need not be valid JSON."""

    name: str
    args: Any = field(default_factory=dict)
    id: str | None = None


@dataclass(frozen=True)
class Reply:
    """What the model says. `finish_reason` is stop, length, tool_calls, content_filter or pause_turn."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass
class Turn:
    """A message. Each tool result is a turn of its own, with the role `tool`."""

    role: str
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None
    signed: bool = False
    """It came back with its signed reasoning."""
    paused: bool = False
    reasoning: str = ""
    """Unsigned reasoning, which only OpenAI Chat sends back."""


@dataclass
class Request:
    """What a client asked for, the same in every format."""

    format: str
    body: dict[str, Any]
    model: str
    messages: list[Turn]
    """Without the partial answer of a continuation, which is `prefix`."""
    tools: dict[str, Any] = field(default_factory=dict)
    """The JSON schema of each tool offered, by name."""
    max_tokens: int | None = None
    stream: bool = True
    _: KW_ONLY
    tool_choice: str = "auto"
    """`auto`, `none`, `required`, or the name of the tool that must be called."""
    schema: Any = None
    """The JSON schema that the answer must fit, if any."""
    top_logprobs: int | None = None
    """How many alternatives are wanted for each token. None if logprobs are not asked for."""
    prompt: str = field(init=False)
    """The last thing the user said."""
    prefix: str | None = field(default=None, init=False)
    """The partial answer that the model is to continue."""
    reasoning_prefix: str | None = field(default=None, init=False)
    """The reasoning that came with it. It is unfinished if `prefix` is None."""
    told_to_continue: bool = field(default=False, init=False)
    attempt: int = field(default=0, init=False)
    """Which request with this prompt it is, from 1."""
    is_probe: bool = field(default=False, init=False)
    """The client has marked it as its own, with an `X-Streamkit-Probe` header. Scripts do not apply to it."""

    def __post_init__(self) -> None:
        turns = self.messages
        if self.max_tokens is not None and (type(self.max_tokens) is not int or self.max_tokens < 1):
            raise Refusal(400, f"The token limit must be a positive integer, not {self.max_tokens!r}.")
        if not any(turn.role == "user" for turn in turns):
            raise Refusal(400, "At least one user message is required.")
        _check_history(turns)
        if len(turns) > 2 and turns[-2].role == "assistant" and turns[-1].text.startswith(CUT_OFF):
            self.told_to_continue = True
            turns.pop()
        if turns[-1].role == "assistant" and not turns[-1].paused:
            partial = turns.pop()
            self.prefix = None if partial.reasoning and not partial.text else partial.text
            self.reasoning_prefix = partial.reasoning or None
        self.prompt = turns[-len(self.since_prompt) - 1].text

    @property
    def since_prompt(self) -> list[Turn]:
        """The model's replies and the tools' results that follow the prompt."""
        roles = [turn.role for turn in self.messages]
        return self.messages[len(roles) - roles[::-1].index("user") :]

    @property
    def step(self) -> int:
        """How many times the model has already replied to the prompt."""
        return sum(turn.role == "assistant" for turn in self.since_prompt)

    @property
    def tool_results(self) -> list[str]:
        """The results sent since the prompt, in order."""
        return [turn.text for turn in self.since_prompt if turn.role == "tool"]


def _check_history(turns: list[Turn]) -> None:
    unanswered: list[str | None] = []
    for turn in turns:
        if turn.role == "tool":
            if turn.call_id not in unanswered:
                raise Refusal(400, f"The tool result {turn.call_id!r} answers no preceding tool call.")
            unanswered.remove(turn.call_id)
            continue
        if unanswered:
            break
        has_content = turn.text or turn.tool_calls or turn.paused or turn.signed
        if turn.role == "assistant" and not (has_content or (turn.reasoning and turn is turns[-1])):
            raise Refusal(400, EMPTY_TURN)
        unanswered = [call.id for call in turn.tool_calls]
    if unanswered:
        raise Refusal(400, f"Each tool call must be followed by its result; none came for {unanswered}.")
