"""What the host has decided stands: its agent's system prompt, tools and output type, and its cap on tokens.

Each has many spellings, since a job may be written for any provider. A job that touches one is refused
rather than trimmed, so that nothing which a caller asked for is silently ignored.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from ..adapters.formats.format import lookup
from ..agents.agent import Agent
from ..errors import ConfigError
from .service import Job

Setting = Literal["system", "tools", "output"]
SETTINGS: tuple[Setting, ...] = get_args(Setting)

_WORDS = {"system": "system prompt", "tools": "tools", "output": "output type"}
# These match a name in lower case and without underscores, as Gemini takes both `top_k` and `topK`.
_SPELLINGS = {
    "system": re.compile(r"system.*|instructions?|modelidentity"),
    "tools": re.compile(r".*tool.*|function.*|websearchoptions"),
    "output": re.compile(r"(response|output)?format|response(json)?schema|responsemimetype"),
}
_TOKEN_LIMIT = re.compile(r"max(completion|output)?tokens|npredict")
_CHOICES = re.compile(r"n|candidatecount")
_GROUPS = re.compile(r"generationconfig|outputconfig|text|chattemplatekwargs")  # of further parameters
# Messages are judged by what is known to be harmless, because providers keep adding roles and items.
_HISTORY_ROLES = ("user", "assistant", "model", "tool", "function")
_HISTORY_ITEMS = re.compile(r"message|reasoning|(function|custom_tool)_call(_output)?|web_search_call")
_TOOL_CHANGES = ("tool_addition", "tool_removal", "mcp_tool_listing")  # Anthropic's blocks


@dataclass(frozen=True, slots=True)
class Rules:
    fixed: Collection[str] = ()
    max_tokens: int | None = None

    @classmethod
    def of(cls, model: object, allow: Collection[str], max_tokens: int | None = None) -> Self:
        """A plain `Client` has decided nothing. An agent's tools are fixed even if it has none."""
        if isinstance(allow, str) or set(allow) - set(SETTINGS):
            raise ConfigError(f"allow is a list of any of {', '.join(SETTINGS)}; got {allow!r}")
        if max_tokens is not None and not (type(max_tokens) is int and max_tokens > 0):
            raise ConfigError(f"max_tokens must be a whole number above 0; got {max_tokens!r}")
        if not isinstance(model, Agent):
            return cls((), max_tokens)
        decided = {"system": bool(model.system), "tools": True, "output": model.output_type is not None}
        return cls([name for name in SETTINGS if decided[name] and name not in allow], max_tokens)

    def check(self, job: Job) -> None:
        """Raises `ConfigError` for a job that would change what is fixed, or go past the cap."""
        if why := self.refuses(job):
            raise ConfigError(why)

    def refuses(self, job: Job) -> str | None:
        for setting, how in _changes(job) if self.fixed else ():
            if setting in self.fixed:
                return f"this server has its own {_WORDS[setting]}, so a job cannot {how}"
        if self.max_tokens is None:
            return None
        for place, name, value in _parameters(job.params):
            if _TOKEN_LIMIT.fullmatch(name) and not (type(value) is int and 0 < value <= self.max_tokens):
                return f"on this server, params.{place} must be a whole number from 1 to {self.max_tokens}"
            if _CHOICES.fullmatch(name) and value != 1:
                return f"this server caps a reply's tokens, so params.{place} must be 1"
        return None

    def capped(self, params: dict[str, Any]) -> dict[str, Any]:
        """With one limit, in the spelling that is translated for every provider. Another may be ignored."""
        if self.max_tokens is None:
            return params
        limits = [value for _, name, value in _parameters(params) if _TOKEN_LIMIT.fullmatch(name)]
        asked = [limit for limit in limits if type(limit) is int and limit > 0]
        return _without_limits(params) | {"max_tokens": min([self.max_tokens, *asked])}


STRICTEST = Rules(SETTINGS, 1)


def _changes(job: Job) -> Iterator[tuple[str, str]]:
    """Each setting that the job would change, and how."""
    for place, name, _ in _parameters(job.params):
        for setting, spelling in _SPELLINGS.items():
            if spelling.fullmatch(name):
                yield setting, f"set params.{place}"
    for number, message in enumerate(job.messages, 1):
        role, kind = message.get("role", "user"), str(message.get("type", "message"))
        if role not in _HISTORY_ROLES:
            yield "system", f"give message {number} the role {role!r}"
        if not _HISTORY_ITEMS.fullmatch(kind):
            for setting in "tools", "system":
                yield setting, f"give message {number} the type {kind!r}"
        if message.keys() & {"tools", "functions"}:
            yield "tools", f"declare more in message {number}"
        content = message.get("content")
        if isinstance(content, list) and any(lookup(block, "type") in _TOOL_CHANGES for block in content):
            yield "tools", f"change them in message {number}"
        if message.keys() & {"response_format", "output_config"}:
            yield "output", f"set another in message {number}"


def _plain(name: str) -> str:
    return name.lower().replace("_", "")


def _is_group(name: str, value: Any) -> bool:
    return isinstance(value, dict) and bool(_GROUPS.fullmatch(_plain(name)))


def _parameters(params: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str, Any]]:
    """Each parameter's dotted place, plain name and value."""
    for name, value in params.items():
        yield prefix + name, _plain(name), value
        if _is_group(name, value):
            yield from _parameters(value, f"{prefix}{name}.")


def _without_limits(params: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _without_limits(value) if _is_group(name, value) else value
        for name, value in params.items()
        if not _TOKEN_LIMIT.fullmatch(_plain(name))
    }
