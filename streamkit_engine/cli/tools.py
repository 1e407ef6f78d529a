"""`--tools module:name`, and other options that name the user's own code."""

import argparse
import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from ..agents import Agent
from ..agents.agent import Model
from ..errors import ConfigError
from .options import positive


def add_tools_argument(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("tools").add_argument
    add(
        "--tools",
        action="append",
        default=[],
        metavar="MODULE:NAME",
        help="a function, or a list of them, that the model may call; may be repeated",
    )
    add("--max-steps", type=positive(int), metavar="N", help="replies in one run (default: 20)")


def with_tools(llm: Model, args: argparse.Namespace, *, can_approve: bool = True) -> Model:
    """An agent with the tools that the options name, or `llm` itself if they name none.

    Pass `can_approve=False` where nobody could answer, such as in a batch.
    """
    if not args.tools:
        if args.max_steps:
            raise ConfigError("--max-steps needs --tools")
        return llm
    agent = Agent(llm, [each for spec in args.tools for each in _load(spec)], max_steps=args.max_steps or 20)
    marked = [each.name for each in agent.tools.values() if each.approval]
    if marked and not can_approve:
        raise ConfigError(
            f"nobody can approve a call in a batch, and these tools need approval: {', '.join(marked)}. "
            "Leave them out, or use `streamkit chat`"
        )
    return agent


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


def _load(spec: str) -> list[Callable[..., Any]]:
    found = load_named("--tools", spec)
    if not (callable(found) or (isinstance(found, list | tuple) and found)):
        raise ConfigError(f"--tools: {spec} must be a function, or a list of one or more")
    return [found] if callable(found) else list(found)
