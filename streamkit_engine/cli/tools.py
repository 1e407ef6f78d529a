"""`--tools`, `--mcp`, and other options that name the user's own code."""

import argparse
import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from ..agents import Agent, MCPServer
from ..agents.run import MAX_STEPS, Model
from ..agents.toolbox import marked_for_approval
from ..errors import ConfigError
from .options import positive

_SERVER_OPTIONS = {
    "only": ("TOOLS", "offer only these of its tools: names with commas between them; * is a wildcard"),
    "approval": ("TOOLS", "each call of these waits for a person's yes"),
    "idempotent": ("TOOLS", "these may be called again when a call's outcome is unknown"),
    "prefix": ("TEXT", "put this before the names of its tools"),
    "env": ("VARIABLES", "pass these on to a command, which otherwise gets only PATH, HOME and the like"),
    "token": ("VARIABLE", "send this variable's value to a URL, as a bearer token"),
}


def add_tools_argument(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("tools").add_argument
    add(
        "--tools",
        action="append",
        default=[],
        metavar="MODULE:NAME",
        help="a function, or a list of them, that the model may call; may be repeated",
    )
    add(
        "--mcp",
        action=_AddServer,
        default=[],
        metavar="COMMAND|URL",
        help="an MCP server whose tools the model may call; may be repeated. "
        "The --mcp-... options apply to the --mcp before them",
    )
    for option, (metavar, help) in _SERVER_OPTIONS.items():
        add(f"--mcp-{option}", action=_SetOnServer, default=argparse.SUPPRESS, metavar=metavar, help=help)
    add("--max-steps", type=positive(int), metavar="N", help="replies in one run (default: 20)")


class _AddServer(argparse.Action):
    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, option: str | None = None) -> None:
        args.mcp = [*args.mcp, (value, {name: [] for name in _SERVER_OPTIONS})]


class _SetOnServer(argparse.Action):
    """For one server only, so that a secret reaches no other."""

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, option: str | None = None) -> None:
        if not args.mcp:
            raise argparse.ArgumentError(self, "must follow the --mcp that it is for")
        _, options = args.mcp[-1]
        options[self.dest.removeprefix("mcp_")] += [each.strip() for each in value.split(",")]


def with_tools(llm: Model, args: argparse.Namespace, *, can_approve: bool = True) -> Model:
    """An agent with the tools that the options name, or `llm` itself if they name none.

    Enter an agent with `async with`, which starts its MCP servers. Pass `can_approve=False` where nobody
    could answer, such as in a batch.
    """
    tools = [each for spec in args.tools for each in _load(spec)]
    tools += [_server(target, options) for target, options in args.mcp]
    if not tools:
        if args.max_steps:
            raise ConfigError("--max-steps needs --tools or --mcp")
        return llm
    if not can_approve and (marked := marked_for_approval(tools)):
        raise ConfigError(
            f"nobody can approve a call in a batch, and these need approval: {', '.join(marked)}. "
            "Leave them out, or use `streamkit chat`"
        )
    return Agent(llm, tools, max_steps=args.max_steps or MAX_STEPS)


def _server(target: str, options: dict[str, list[str]]) -> MCPServer:
    for single in "token", "prefix":
        if len(options[single]) > 1:
            raise ConfigError(f"a server takes one --mcp-{single}")
    tokens = [_variable("--mcp-token", name).strip() for name in options["token"]]
    return MCPServer(
        target,
        env={name: _variable("--mcp-env", name) for name in options["env"]},
        headers={"Authorization": f"Bearer {tokens[0]}"} if tokens else None,
        only=options["only"] or True,
        approval=options["approval"],
        idempotent=options["idempotent"],
        prefix="".join(options["prefix"]),
    )


def _variable(option: str, name: str) -> str:
    if not os.environ.get(name):  # the name is not shown, since it may be the secret itself
        raise ConfigError(f"{option} takes the name of an environment variable that is set")
    return os.environ[name]


def load_named(option: str, spec: str) -> Any:
    module_name, _, name = spec.rpartition(":")
    module_name = module_name.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not name or not module_name or module_name.startswith("."):
        raise ConfigError(
            f"{option} takes MODULE:NAME, such as mine:NAME for mine.py in this folder; got {spec!r}"
        )
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = import_module(module_name)
    except Exception as error:
        raise ConfigError(f"{option} cannot import {module_name}: {type(error).__name__}: {error}") from None
    if not hasattr(module, name):
        raise ConfigError(f"{option}: {getattr(module, '__file__', None) or module_name} has no {name!r}")
    return getattr(module, name)


def _load(spec: str) -> list[Callable[..., Any] | MCPServer]:
    found = load_named("--tools", spec)
    if callable(found) or isinstance(found, MCPServer):
        return [found]
    if not (isinstance(found, list | tuple) and found):
        raise ConfigError(f"--tools: {spec} must be a function or an MCPServer, or a list of one or more")
    return list(found)
