"""What each column is for. Most inputs have one set of columns, so this is worked out once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ...errors import ConfigError
from .params import CONVERTERS, SOMETIMES_PARAMS
from .records import MAX_COLUMNS, BadRow, listed, plain_name, shown
from .template import Template

CONVERSATIONS = ("conversations", "conversation")
_ASKED = ("prompt", "messages")
_ROLES = {name: name for name in ("id", "custom_id", *_ASKED, "model", "params", "system")} | {
    "system_prompt": "system",
    "instructions": "system",
}
# A template is for data that was not made for us, where such a column may well mean something else.
_ORDINARY_WORDS = {
    *("system", "instructions", "params", "temperature", "seed", "stop", "tools", "functions"),
    *("verbosity", "truncation", "modalities", "logprobs", "service_tier"),
}


@dataclass(frozen=True)
class Uses:
    """What the user has said of the columns."""

    template: Template | None = None
    send: Sequence[str] = ()
    carry: Sequence[str] = ()
    attach: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.template and not (self.template.placeholders or self.attach):
            raise ConfigError(
                "--template names no {column}, so every row would get the same prompt. "
                "To read it from a file, use --template-file"
            )
        if both := set(map(plain_name, self.send)) & set(map(plain_name, self.carry)):
            raise ConfigError(f"both --send and --carry name the column {shown(both.pop())}")

    def is_header(self, cells: Collection[str]) -> bool:
        names = set(map(plain_name, cells))
        if self.template:
            return self.template.fits(cells) and (
                bool(self.template.placeholders) or names >= set(map(plain_name, self.attach))
            )
        return not names.isdisjoint((*_ASKED, *CONVERSATIONS))

    def require_among(self, columns: Collection[str]) -> None:
        names = set(map(plain_name, columns))
        for option, named in (("--send", self.send), ("--carry", self.carry), ("--attach", self.attach)):
            for name in named:
                if plain_name(name) not in names:
                    raise ConfigError(
                        f"{option} names no column: {shown(name)} is not in {listed(list(columns))}"
                    )


class Layout:
    def __init__(self, columns: tuple[str, ...], uses: Uses) -> None:
        if len(columns) > MAX_COLUMNS:
            raise BadRow(f"over the limit of {MAX_COLUMNS:,} columns")
        self.places = uses.template.match(columns) if uses.template else []
        self.roles: dict[str, str] = {}
        self.params: list[tuple[str, str]] = []
        """Each such column, with the parameter's name."""
        self.attached = [c for name in uses.attach for c in columns if plain_name(c) == plain_name(name)]
        sent, carried = set(map(plain_name, uses.send)), set(map(plain_name, uses.carry))
        data = {column for column, _ in self.places}.union(self.attached)
        unclear = []
        for column in columns:
            name = plain_name(column)
            role = _ROLES.get(name)
            if name in carried or (uses.template and role in _ASKED):
                continue
            if name not in sent and role not in ("id", "custom_id"):
                if column in data:  # even if it is called `temperature` or `model`
                    continue
                if uses.template and name in _ORDINARY_WORDS:
                    unclear.append(column)
            if role:
                if (other := self.roles.setdefault(role, column)) != column:
                    raise BadRow(f"both {shown(other)} and {shown(column)} give the {role}; rename one")
            elif name in CONVERTERS or name in SOMETIMES_PARAMS or name in sent:
                self.params.append((column, name))
            elif name in CONVERSATIONS and not uses.template:
                self.roles.setdefault("conversation", column)
        if unclear:
            raise ConfigError("\n".join(map(_question, unclear)))
        if custom_id := self.roles.pop("custom_id", None):
            self.roles.setdefault("id", custom_id)
        self.names_id = self.roles.get("id") == "id"
        """The column `id` is the output's field of that name, and is not carried as well."""


def _question(column: str) -> str:
    name = plain_name(column)
    meaning = {"system": "the system prompt", "params": "parameters"}.get(_ROLES.get(name, ""), "a parameter")
    return (
        f"is the column {shown(column)} meant for the model? Pass --send {name} to send it as {meaning}, "
        f"or --carry {name} to only copy it to the output"
    )
