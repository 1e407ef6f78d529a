"""What can be said of a vendor. presets.py says it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..adapters.formats import FORMATS
from ..adapters.formats.format import Body, Format
from ..adapters.formats.openai_chat.messages import Thinking
from ..messages import Message

__all__ = ["Prefill", "Preset", "Thinking", "ThinkingPrefill"]


@dataclass(frozen=True, kw_only=True)
class Prefill:
    """How an endpoint is asked to continue a trailing assistant message."""

    message: Mapping[str, Any] = field(default_factory=dict)
    body: Mapping[str, Any] = field(default_factory=dict)
    version: str | None = None
    """Replaces the URL's version."""

    def added_to(self, body: Body, format: Format, text: str, **fields: str) -> Body:
        """A copy of `body` that asks to continue a message with `text` and any other `fields`."""
        body = format.extended(body, [Message("assistant", text)])
        body[format.turns_field][-1].update(self.message, **fields)
        return {**body, **self.body}


@dataclass(frozen=True, kw_only=True)
class ThinkingPrefill:
    """One way to ask for the rest of a reply that has thinking in it."""

    during: Prefill | None = None
    """For a reply that was cut in its thinking."""
    after: Prefill
    """For one that was cut in the text that follows."""
    tags: tuple[str, str] | None = None
    """What goes before and after the thinking in the message's content. Otherwise it has its own field."""

    def added_to(self, body: Body, preset: "Preset", thinking: str, text: str) -> Body:
        """A copy of `body` that asks to continue `text` or, if there is none, `thinking`."""
        prefill, format = self.after if text else self.during, FORMATS[preset.format]
        assert prefill and preset.thinking and preset.thinking.field
        if self.tags:
            opening, closing = self.tags
            return prefill.added_to(body, format, opening + thinking + (text and closing + text))
        return prefill.added_to(body, format, text, **{preset.thinking.field: thinking})


@dataclass(frozen=True, kw_only=True)
class Preset:
    """One vendor's address, key, wire format and habits. Add one to `PRESETS` to give it a name."""

    host: str | None
    """The vendor's own address. It may have a `{region}`."""
    domains: tuple[str, ...] = ()
    """The endings of other host names that are the vendor's own."""
    regional_hosts: Mapping[str, str] = field(default_factory=dict)
    """For the regions that do not follow the pattern of `host`."""
    variables: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The environment variables that give `{region}` and `{project}`."""
    usual_region: str | None = None
    format: str = "openai"
    path: str = "/v1"
    """From the host up to and including the version."""
    sdk_adds_path: bool = False
    """The vendor's SDK appends `path` to any base URL, not only to a bare host."""
    scope: str = ""
    """What follows `path`, unless the base URL has it already."""
    request_path: str | None = None
    """Instead of the format's own. It names the model, and so the body does not."""
    key_variables: tuple[str, ...] = ()
    token_variable: str | None = None
    """A bearer token, for when there is no key."""
    url_variable: str | None = None
    key_header: str = "Authorization"
    function_header: str | None = None
    """For the token that an `api_key` function gives, if that is not `key_header`."""
    needs_key: bool = True
    headers: Mapping[str, str] = field(default_factory=dict)
    body: Mapping[str, Any] = field(default_factory=lambda: {"stream_options": {"include_usage": True}})
    """Defaults for every request."""
    spelling: Mapping[str, str] = field(default_factory=dict)
    """Portable parameters that go by another name under this preset."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """The same, but only at the vendor's own address. Other servers may not know that name."""
    lacks: tuple[str, ...] = ()
    """Portable parameters that have no counterpart. At the vendor's own address they are refused."""
    strict: tuple[str, ...] = ("tools", "response_format")
    """The parameters whose schemas are marked as strict or not."""
    thinking: Thinking | None = None
    """How earlier turns' thinking goes back in OpenAI Chat. With None, it goes back as it came."""
    prefill: Prefill | None = None
    thinking_prefills: tuple[ThinkingPrefill, ...] = ()
    """The first that passes the probe is used. There is none where thinking is signed."""
    families: Mapping[str, "Preset"] = field(default_factory=dict)
    """Other presets, for the models whose names have these regular expressions in them."""
    simulated: bool = False
    """With no base URL, the client starts the simulator. The model's name is one of its profiles."""

    def for_model(self, name: str) -> "Preset":
        """The preset of the model's family, or this one."""
        return next((each for pattern, each in self.families.items() if re.search(pattern, name)), self)

    def wire_format(self) -> Format:
        """Its format, at its own `request_path` if it has one."""
        format: Format = FORMATS[self.format]
        return replace(format, path=self.request_path, names_model=False) if self.request_path else format
