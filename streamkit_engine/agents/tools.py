"""A plain function as a tool: its schema, and the check of its arguments."""

import inspect
import re
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar, get_args, get_type_hints, overload

import msgspec

from ..chunks import Chunk, Citation, Diff, ToolProgress
from ..errors import ConfigError
from ..runtime.json import json_safe
from .docstrings import split_docstring
from .schemas import Shape

P = ParamSpec("P")
R = TypeVar("R")

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")  # what every provider takes
_ABSENT = object()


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


class Tool(Generic[P, R]):
    """What `tool` returns. Calling it calls the function."""

    def __init__(
        self,
        function: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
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
        if timeout is not None and not timeout > 0:
            raise ConfigError(f"a tool's timeout is in seconds, above 0; got {timeout}")
        self.function = function
        self.approval, self.idempotent, self.timeout = approval, idempotent, timeout
        self.is_async = inspect.iscoroutinefunction(code)

        hints, defaults = self._parameters(code)
        self._context_names = [name for name, hint in hints.items() if ToolContext in (hint, *get_args(hint))]
        fields: list[Any] = [
            (name, hint, msgspec.field(default_factory=lambda: _ABSENT)) if name in defaults else (name, hint)
            for name, hint in hints.items()
            if name not in self._context_names
        ]
        arguments = msgspec.defstruct(self.name, fields, kw_only=True, forbid_unknown_fields=True)
        self._shape = Shape(arguments, f"the arguments of the tool {self.name}")
        self.schema = self._declare(inspect.getdoc(inner) or "", description, defaults)
        """The tool as OpenAI Chat declares it."""

    def _parameters(self, code: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        try:
            annotated = get_type_hints(code, include_extras=True)
            parameters = inspect.signature(self.function).parameters
        except (NameError, ValueError) as error:
            raise ConfigError(f"the signature of the tool {self.name} cannot be read: {error}") from None
        bound = self.function.keywords if isinstance(self.function, partial) else {}  # not the model's to set
        hints, defaults = {}, {}
        for name, parameter in parameters.items():
            if name in bound or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                continue
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise ConfigError(f"the tool {self.name} must take {name!r} by name")
            hints[name] = annotated.get(name, Any)
            if parameter.default is not parameter.empty:
                defaults[name] = parameter.default
            for extra in (parameter.default, *getattr(hints[name], "__metadata__", ())):
                if type(extra).__module__.startswith(("pydantic.", "annotated_types")):
                    raise ConfigError(
                        f"the {type(extra).__name__} on {name!r} of the tool {self.name} would not be "
                        "enforced; use msgspec.Meta, or take a pydantic model"
                    )
        return hints, defaults

    def _declare(self, doc: str, description: str | None, defaults: dict[str, Any]) -> dict[str, Any]:
        parameters = {key: value for key, value in self._shape.schema.items() if key != "title"}
        summary, described = split_docstring(doc)
        parameters["properties"] = {
            name: schema
            | ({"description": described[name]} if name in described else {})
            | ({"default": defaults[name]} if type(defaults.get(name)) in (str, int, float, bool) else {})
            for name, schema in parameters["properties"].items()
        }
        described_as = {"description": description or summary} if description or summary else {}
        return {"type": "function", "function": {"name": self.name, **described_as, "parameters": parameters}}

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
            approval=self.approval,
            idempotent=self.idempotent,
            timeout=self.timeout,
        )

    def check(self, args: Any) -> dict[str, Any]:
        """The function's keyword arguments for a call's JSON arguments."""
        given = msgspec.structs.asdict(self._shape.read(msgspec.json.encode(args)))
        return {name: value for name, value in given.items() if value is not _ABSENT}

    def bind(self, arguments: dict[str, Any], context: ToolContext) -> Callable[[], Any]:
        function: Callable[..., Any] = self.function
        return partial(function, **arguments, **dict.fromkeys(self._context_names, context))


def _inner(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    wrapped = inspect.unwrap(function, stop=lambda each: isinstance(each, Tool))
    if isinstance(wrapped, Tool):  # its options, approval among them, would be lost without a word
        raise ConfigError(f"{wrapped.name} is a tool already; apply `tool` last, outside any other wrapper")
    return function


@overload
def tool(
    function: Callable[P, R],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    approval: bool = False,
    idempotent: bool = False,
    timeout: float | None = None,
) -> Tool[P, R]: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    approval: bool = False,
    idempotent: bool = False,
    timeout: float | None = None,
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Any = None, /, **options: Any) -> Any:
    """Give a function options as a tool; one that needs none can be passed as it is.

    With `approval`, each call waits for a person's yes. `idempotent` says that a call which a crash
    has interrupted may be run again.
    """
    return partial(Tool, **options) if function is None else Tool(function, **options)


def tools_by_name(functions: Iterable[Callable[..., Any]]) -> dict[str, Tool[..., Any]]:
    if not isinstance(functions, Iterable):
        raise ConfigError("tools must be a list of functions")
    tools: dict[str, Tool[..., Any]] = {}
    for function in functions:
        each = function if isinstance(function, Tool) else Tool(function)
        if tools.setdefault(each.name, each) is not each:
            raise ConfigError(f"two tools are named {each.name}; rename one with tool(function, name=...)")
    return tools
