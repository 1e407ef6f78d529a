"""A plain function as a tool: its options, its declaration, and the context that it may take."""

import inspect
import re
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

import msgspec

from ..chunks import Chunk, Citation, Diff, ToolProgress
from ..errors import ConfigError
from ..runtime.json import json_safe
from .arguments import Arguments, GivenArguments, HintedArguments, Signature
from .docstrings import split_docstring

P = ParamSpec("P")
R = TypeVar("R")

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")  # what every provider takes


class ToolContext:
    """Given to a tool that has a parameter of this type. A sync tool may use it from any thread."""

    def __init__(
        self,
        call_id: str,
        idempotency_key: str,
        send: Callable[[Chunk], None],
        stream_id: str | None = None,
        data: Any = None,
    ) -> None:
        self.call_id = call_id
        """The call's id in its stream."""
        self.stream_id = stream_id
        """The id of the stream that made the call. It is None under a `ToolRunner`."""
        self.data = data
        """This call's own copy of the `tool_data` that the host gave, or None. The model cannot set it."""
        self.idempotency_key = idempotency_key
        """The same if this call is run again after a crash, and different for every other call."""
        self.cancelled = False
        """The call has timed out or its stream has stopped. A sync tool that runs long should check."""
        self._send = send

    def progress(self, message: str) -> None:
        """Tell the stream's readers how far the tool has come, as a `ToolProgress` chunk."""
        self._send(ToolProgress(self.call_id, json_safe(str(message))))

    def emit(self, chunk: Diff | Citation) -> None:
        """Add a `Diff` or a `Citation` to the stream. The model does not see it."""
        if not isinstance(chunk, Diff | Citation):
            raise TypeError(f"a tool can emit a Diff or a Citation, not {type(chunk).__name__}")
        self._send(msgspec.convert(json_safe(chunk), type(chunk)))


class _Options(TypedDict, total=False):
    name: str | None
    description: str | None
    parameters: dict[str, Any] | None
    approval: bool
    idempotent: bool
    timeout: float | None


class Tool(Generic[P, R]):
    """A function with its declaration and options, as `tool` returns it. Calling it calls the function."""

    def __init__(
        self,
        function: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        parameters: dict[str, Any] | None = None,
        approval: bool = False,
        idempotent: bool = False,
        timeout: float | None = None,
    ) -> None:
        if not callable(function) or isinstance(function, type):
            raise ConfigError(f"a tool must be a function, not {function!r:.80}")
        inner = _inner(function)
        update_wrapper(self, inner, updated=())
        self.name = name or getattr(inner, "__name__", type(inner).__name__)
        if not _NAME.fullmatch(self.name):
            raise ConfigError(
                f"{self.name!r} cannot name a tool; give up to 64 ASCII letters, digits, _ or - "
                "with tool(function, name=...)"
            )
        code = inner if inspect.isroutine(inner) else inner.__call__
        if inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code):
            raise ConfigError(
                f"the tool {self.name} must return its result; for progress, take a ToolContext"
            )
        check_timeout(timeout)
        self.function = function
        self.approval, self.idempotent, self.timeout = approval, idempotent, timeout
        self.is_async = inspect.iscoroutinefunction(code)

        signature = Signature(function, code, self.name, ToolContext)
        summary, described = split_docstring(inspect.getdoc(inner) or "")
        self._context_names, self._parameters = signature.context_names, parameters
        self._arguments: Arguments = (
            HintedArguments(signature, described)
            if parameters is None
            else GivenArguments(signature, parameters)
        )
        self.schema = declaration(self.name, description or summary, self._arguments.schema)
        """The tool as OpenAI Chat declares it."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., R]":
        """A decorated method is a tool of its instance."""
        if instance is None:
            return self
        return Tool(
            self.function.__get__(instance, owner),
            name=self.name,
            description=self.schema["function"].get("description"),
            parameters=self._parameters,
            approval=self.approval,
            idempotent=self.idempotent,
            timeout=self.timeout,
        )

    def check(self, args: Any) -> dict[str, Any]:
        """The function's keyword arguments for a call's JSON arguments. Raises if they are invalid."""
        return self._arguments.check(args)

    def bind(self, arguments: dict[str, Any], context: ToolContext) -> Callable[[], Any]:
        """The call, ready to be made, with arguments that `check` gave."""
        function: Callable[..., Any] = self.function
        return partial(function, **arguments, **dict.fromkeys(self._context_names, context))


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not timeout > 0:
        raise ConfigError(f"a tool's timeout is in seconds, above 0; got {timeout}")


def declaration(name: str, description: str | None, parameters: dict[str, Any]) -> dict[str, Any]:
    described = {"description": description} if description else {}
    return {"type": "function", "function": {"name": name, **described, "parameters": parameters}}


def _inner(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    wrapped = inspect.unwrap(function, stop=lambda each: isinstance(each, Tool))
    if isinstance(wrapped, Tool):  # its options, approval among them, would be lost without a word
        raise ConfigError(f"{wrapped.name} is a tool already; apply `tool` last, outside any other wrapper")
    return function


@overload
def tool(function: Callable[P, R], /, **options: Unpack[_Options]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[_Options]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Any = None, /, **options: Unpack[_Options]) -> Any:
    """Give a function options as a tool, by a call or as a decorator. One that needs none is a tool as it is.

    Args:
        name: Instead of the function's.
        description: Instead of its docstring.
        parameters: The JSON Schema of its arguments, instead of one made from its type hints. Arguments
            are checked against it, and passed by name as JSON data.
        approval: Each call waits for a person's yes.
        idempotent: A call that a crash has interrupted may be run again.
        timeout: Seconds for each call, instead of the agent's.
    """
    return partial(Tool, **options) if function is None else Tool(function, **options)
