"""One model at one address, with its key. The key goes nowhere else."""

import copy
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import anyio

from ..adapters import Decoder
from ..adapters.formats.conversation import Conversation
from ..adapters.formats.format import Body, Format
from ..errors import ConfigError, StreamError
from ..policies import Limits
from ..resume.joins import JoinKind
from ..state import StreamState
from .address import Address, usual_url
from .credentials import Credentials
from .curl.transfer import Connection, Request
from .preset import Preset
from .presets import WANTS_RESPONSES, on_responses, preset_of
from .tokens import Key, Tokens, as_tokens
from .writer import Params, Writer, encode

RESUME_MODES = ("auto", "restart", "prefill", "prompt")


class Endpoint:
    """It also holds what has been found out about the server, for all its streams to share."""

    def __init__(
        self,
        model: str,
        base_url: str | None,
        api_key: Key | Tokens | None,
        headers: Mapping[str, str],
        resume: str,
        limits: Limits,
        size_limits: Mapping[str, int],
        connection: Connection,
        *,
        finish_reasons: Mapping[str, str] | None = None,
    ) -> None:
        self.model = model
        self.vendor, _, self.name = model.partition(":")
        self.preset = preset = preset_of(model)
        if resume not in RESUME_MODES:
            raise ConfigError(f"resume must be one of {', '.join(RESUME_MODES)}; got {resume!r}")
        self.format: Format = preset.wire_format()
        self.resume = resume
        self.limits = limits
        self.size_limits = size_limits
        self.reading: dict[str, Any] = {**size_limits, "finish_reasons": copy.copy(finish_reasons)}
        """The options of its decoders."""
        self.connection = connection
        if preset.simulated:
            connection.avoid_proxies()
        self.needs_simulator = preset.simulated and not base_url
        self.new_decoder()  # checks the options
        self._responses: Endpoint | None = None
        self._efforts_for_responses: list[object] = []
        self.locate(base_url)
        header, key = self._find_key(headers) if api_key is None else _placed(as_tokens(api_key), preset)
        self.credentials = Credentials(self._address.base_url, headers, preset.headers, header, key)

        self.prefill_kind: JoinKind | None = None
        """What the probe of a plain prefill found; RESTART if the endpoint does not continue."""
        self.probe_replies: dict[bytes, StreamState] = {}
        """By the probe's body. A probe that was refused has an empty reply."""
        self.probing = anyio.Lock()
        self.next_probe_at = float("-inf")
        """After one that could not reach the endpoint."""

    def _find_key(self, headers: Mapping[str, str]) -> tuple[str, str]:
        """The environment's key, which may be empty, and the header that it goes in."""
        preset = self.preset
        key = next(filter(None, map(os.environ.get, preset.key_variables)), "")
        if key or any(name.lower() in (preset.key_header.lower(), "authorization") for name in headers):
            return preset.key_header, key
        # Such a token is often set for other programs and their gateway, so it follows no other base URL.
        token = os.environ.get(preset.token_variable or "")
        if token and self._address.is_at(usual_url(preset)):
            return "Authorization", token
        if preset.needs_key and not self._address.is_local:
            variable = preset.key_variables[-1] if preset.key_variables else preset.token_variable
            raise ConfigError(f"{self.model} needs a key: set {variable}, or pass api_key=")
        return preset.key_header, ""

    def locate(self, base_url: str | None) -> None:
        self._address = Address(base_url, self.preset, self.model, self.format.path)
        self.address = self._address.public
        """The base URL, with nothing that could be a secret."""
        self._prepare(self.model)

    def _prepare(self, whose: str) -> None:
        self._path = self.format.path.format(model=quote(self.name.removeprefix("models/"), safe="@"))
        self._url = self._address.url(self._path)
        self.writer = Writer(self.preset, self.name, whose, at_vendor=self._address.is_vendors(self.preset))

    def new_decoder(self, **options: Any) -> Decoder:
        return self.format.decoder(**self.reading, **options)

    def body(self, turns: Conversation, params: Params) -> Body:
        return self.writer.body(turns, params, self.writer.settings(params))

    def request(self, body: Body | None, *, under: str = "", version: str | None = None) -> Request:
        """A request to the format's path, or to what lies `under` it. With no body, a GET."""
        url = self._address.url(self._path + under, version) if under or version else self._url
        return Request(url, None if body is None else encode(body), self.connection)

    def serving(self, params: Params) -> "Endpoint":
        """This endpoint, or its twin on Responses if it is known to refuse such a request's tools."""
        is_refused = params.get("tools") and params.get("reasoning_effort") in self._efforts_for_responses
        return self._responses if is_refused and self._responses else self

    def learn(self, params: Params, refusal: StreamError) -> Params:
        """Heed a refusal of a request with `params`. Returns the parameters to ask with next."""
        has_chat_tools = self.format.name == "openai" and params.get("tools")
        if not (has_chat_tools and re.search(WANTS_RESPONSES, refusal.message)):
            return self.writer.learn(params, refusal)
        # By effort, since with another the same model may take tools, and a `seed` or a `stop` with them.
        if params.get("reasoning_effort") not in self._efforts_for_responses:
            self._efforts_for_responses.append(params.get("reasoning_effort"))
        self._responses = self._responses or self._twin_on_responses()
        return params

    def _twin_on_responses(self) -> "Endpoint":
        twin = copy.copy(self)
        twin.preset = on_responses(self.preset)
        twin.format = twin.preset.wire_format()
        twin._prepare(f"{self.model} takes tools only through the Responses API, which")
        return twin


def _placed(key: str | Tokens, preset: Preset) -> tuple[str, str | Tokens]:
    header = preset.function_header if isinstance(key, Tokens) else None
    return header or preset.key_header, key
