"""The bodies of one endpoint's requests, and what its refusals teach about them.

A body is the turns and the settings, which are all the rest. The rows of a job share their parameters, so
the settings are worked out once and kept. They are shared between bodies, and must never be changed.

A lesson takes back something that we added or spelt. It never drops anything that the user asked for.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from ..adapters.formats.conversation import Conversation
from ..adapters.formats.format import Body, lookup
from ..adapters.formats.strict import with_strict
from ..errors import ConfigError, StreamError
from ..messages import Message
from . import presets
from .preset import Preset

Params = Mapping[str, Any]

_MOST_KEPT = 64
_ASKS_NOTHING = {"logprobs": False, "tool_choice": "auto", "stop": [], "top_logprobs": 0}
_CHOICE_COUNTS = (
    *("n", "n_cmpl", "num_return_sequences", "candidate_count", "candidateCount"),
    *(
        f"{config}.{count}"
        for config in ("generationConfig", "generation_config")
        for count in ("candidateCount", "candidate_count")
    ),
)
_MAY_COUNT_CHOICES = frozenset(place.partition(".")[0] for place in _CHOICE_COUNTS)
_encode = msgspec.json.Encoder().encode


class Settings(NamedTuple):
    fields: Body
    token_limit: int | None


class Writer:
    """`whose` names the endpoint in errors."""

    def __init__(self, preset: Preset, name: str, whose: str, *, at_vendor: bool) -> None:
        self._preset, self._whose = preset, whose
        self._format = preset.wire_format()
        self._head: Body = {"model": name, "stream": True} if self._format.names_model else {}
        self._lacks = preset.lacks if at_vendor else ()
        # Another server behind the preset gets its own fields back, unless the preset is about just that.
        self._thinking = preset.thinking if at_vendor or (preset.thinking and preset.thinking.field) else None
        self._kept: dict[bytes, Settings] = {}
        # What refusals may change.
        self._defaults = dict(preset.body)
        self._names = {**preset.spelling, **(preset.renamed if at_vendor else {})}
        self._never_strict: set[int] = set()

    def settings(self, params: Params) -> Settings:
        """Raises a `ConfigError` for parameters that cannot be sent."""
        if isinstance(params.get("system"), str):
            params = {**params, "system": None}  # it is a turn
        key = encode(params) if params else b""
        settings = self._kept.get(key)
        if settings is None:
            if len(self._kept) >= _MOST_KEPT:
                self._kept.clear()
            settings = self._kept[key] = self._translate(params)
        return settings

    def body(self, turns: Conversation, params: Params, settings: Settings) -> Body:
        system = params.get("system")
        if isinstance(system, str):
            turns = [Message("system", system), *turns]
        written = self._thinking.write(turns) if self._thinking else self._format.write_turns(turns)
        return {**self._head, **written, **settings.fields}

    def _translate(self, params: Params) -> Settings:
        given = {name: value for name, value in params.items() if value is not None}
        given.pop("n", None)  # it can only be 1, and not every format has it
        for name in self._lacks:
            if name in given and given.pop(name) != _ASKS_NOTHING.get(name):
                raise ConfigError(f"{self._whose} has no `{name}` parameter, nor one like it; leave it out")
        given = {self._names.get(name, name): value for name, value in given.items()}
        if not (self._never_strict and _schemas_in(params) in self._never_strict):
            given = with_strict(given, self._preset.strict)
        # None also takes away a default, unless it is a token limit, which has one because it is required.
        defaults = {
            name: value
            for name, value in self._defaults.items()
            if params.get(name, value) is not None or name in self._format.max_tokens
        }
        fields = self._format.settings(given, defaults)
        limit = self._format.token_limit(fields)
        return Settings(fields, limit and limit[1])

    def learn(self, params: Params, refusal: StreamError) -> Params:
        """Heed a refusal of a request with `params`. Returns the parameters to ask with next."""
        words = f"{refusal.param or ''} {refusal.message}"
        if "stream_options" in words and "stream_options" not in params:
            return {**params, "stream_options": None}  # some errors quote the whole body, so see `confirm`
        if re.search(presets.WANTS_NEW_LIMIT, words):
            self._names["max_tokens"] = "max_completion_tokens"
        elif self._has_default_limit(params) and re.search(presets.LIMIT_TOO_HIGH, words):
            ceiling = re.search(presets.CEILING, words)
            if ceiling is None:  # a long prompt may have left too little room, which says nothing of others
                return {**params, "max_tokens": min(self._defaults["max_tokens"], presets.MODEST_LIMIT)}
            self._defaults["max_tokens"] = min(self._defaults["max_tokens"], int(ceiling[1]))
        elif re.search(presets.DISLIKES_STRICT, words):
            self._never_strict.add(_schemas_in(params))
        else:
            return params
        self._kept.clear()
        return params

    def confirm(self, asked: Params, served: Params) -> None:
        """A request that was refused with the first parameters has been served with the second."""
        if served.keys() - asked.keys() == {"stream_options"} and self._defaults.pop("stream_options", None):
            self._kept.clear()

    def _has_default_limit(self, params: Params) -> bool:
        given = (params.get("max_tokens"), params.get("max_completion_tokens"))
        return "max_tokens" in self._defaults and given == (None, None)


def _schemas_in(params: Params) -> int:
    return hash(encode([params.get("tools"), params.get("response_format")]))


def refuse_several_choices(params: Params) -> None:
    """A stream is one answer, so any others would be paid for and thrown away."""
    if _MAY_COUNT_CHOICES.isdisjoint(params):
        return
    for place in _CHOICE_COUNTS:
        if lookup(params, place) not in (None, 1, "1"):
            raise ConfigError(
                f"`{place}` must be 1, since a stream is one answer and the others would be paid for and "
                "lost; for several answers to each prompt, use samples= or --samples"
            )


def encode(body: object) -> bytes:
    try:
        return _encode(body)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"the request cannot be written as JSON: {error}") from None
