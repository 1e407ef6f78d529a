"""The fields of a Chat Completions event that are read, with those that compatible servers add."""

from typing import Any

from ...values import Wire


class Function(Wire):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None


class Fragment(Wire):
    index: int | None = None
    id: str | None = None
    function: Function | None = None
    custom: Function | None = None
    extra_content: Any = None


class Part(Wire):
    text: str | None = None
    thinking: "str | list[Part] | None" = None


class Executed(Wire):
    index: int = 0
    type: str = ""
    name: str | None = None
    arguments: str | None = None
    output: Any = None


class Delta(Wire):
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Fragment] | None = None
    refusal: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    thinking_blocks: list[dict[str, Any]] | None = None
    extra_content: Any = None
    function_call: Function | None = None
    annotations: list[dict[str, Any]] | None = None
    executed_tools: list[Executed] | None = None

    def said(self) -> list[Any]:
        """Its pieces of text, thinking and tool calls, empty ones aside."""
        pieces: list[Any] = [self.content, self.reasoning_content, self.reasoning, self.refusal]
        for function in self.function_call, *(each.function or each.custom for each in self.tool_calls or ()):
            if function:
                pieces += function.name, function.arguments, function.input
        return list(filter(None, pieces))


NOTHING = Delta()


class Choice(Wire):
    index: int | None = 0
    delta: Delta | None = None
    logprobs: Any = None
    finish_reason: str | None = None
    native_finish_reason: Any = None
    message: Delta | None = None
    text: str | None = None
    error: Any = None
    provider_specific_fields: Any = None

    def said(self) -> list[Any]:
        return [self.text] if self.text else (self.delta or self.message or NOTHING).said()

    @property
    def upstream_reason(self) -> Any:
        """The finish reason that OpenRouter or LiteLLM was itself given."""
        more = self.provider_specific_fields
        return self.native_finish_reason or (isinstance(more, dict) and more.get("native_finish_reason"))


class Groq(Wire):
    usage: dict[str, Any] | None = None
    error: Any = None


class Event(Wire):
    choices: list[Choice] | None = None
    usage: dict[str, Any] | None = None
    error: Any = None
    message: Any = None
    citations: Any = None
    x_groq: Groq | None = None
