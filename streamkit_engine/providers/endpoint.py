"""One model at one address, with its key. The key goes nowhere else."""

import ipaddress
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

import anyio
import msgspec

from ..adapters import Decoder
from ..adapters.formats import FORMATS
from ..adapters.formats.conversation import Conversation
from ..adapters.formats.format import Body, Format
from ..errors import ConfigError
from ..policies import Limits
from ..resume.joins import JoinKind
from .credentials import Credentials
from .curl.transfer import Connection, Request
from .exchange import check_url
from .presets import PRESETS, Preset

RESUME_MODES = ("auto", "restart", "prefill", "prompt")
_VERSION = re.compile(r"/(v\d\w*|beta)$")


class Endpoint:
    """It also holds what has been found out about the server, for all its streams to share."""

    def __init__(
        self,
        model: str,
        base_url: str | None,
        api_key: str | None,
        headers: Mapping[str, str],
        resume: str,
        limits: Limits,
        size_limits: Mapping[str, int],
        connection: Connection,
    ) -> None:
        self.model = model
        self.vendor, _, self.name = model.partition(":")
        if self.vendor not in PRESETS or not self.name:
            raise ConfigError(
                f"a model is written preset:name, such as openai:gpt-5; got {model!r}. "
                f"The presets are {', '.join(PRESETS)}"
            )
        if resume not in RESUME_MODES:
            raise ConfigError(f"resume must be one of {', '.join(RESUME_MODES)}; got {resume!r}")
        self.preset = preset = PRESETS[self.vendor]
        self.format: Format = FORMATS[preset.format]
        self.resume = resume
        self.limits = limits
        self.size_limits = size_limits
        self.connection = connection
        if preset.simulated:
            connection.avoid_proxies()
        self.needs_simulator = preset.simulated and not base_url
        self.new_decoder()  # checks the size limits
        usual_url = os.environ.get(preset.url_variable or "") or preset.host
        self.locate(base_url or usual_url)

        header, key = self._find_key(headers, usual_url) if api_key is None else (preset.key_header, api_key)
        self.credentials = Credentials(self._base.geturl(), headers, preset.headers, header, key)

        self.prefill_kind: JoinKind | None = None
        """What the probe found; RESTART if the endpoint does not continue."""
        self.probing = anyio.Lock()
        self.next_probe_at = float("-inf")

    def _find_key(self, headers: Mapping[str, str], usual_url: str | None) -> tuple[str, str]:
        """The environment's key, which may be empty, and the header that it goes in."""
        preset = self.preset
        key = next(filter(None, map(os.environ.get, preset.key_variables)), "")
        if key or any(name.lower() in (preset.key_header.lower(), "authorization") for name in headers):
            return preset.key_header, key
        # Such a token is often set for other programs and their gateway, so it follows no other base URL.
        token = os.environ.get(preset.token_variable or "")
        if token and f"{usual_url}/".strip().startswith(f"{self._base.scheme}://{self._base.netloc}/"):
            return "Authorization", token
        if preset.needs_key and not _is_local(self._base.hostname or ""):
            raise ConfigError(f"{self.model} needs a key: set {preset.key_variables[-1]}")
        return preset.key_header, ""

    def locate(self, base_url: str | None) -> None:
        if base_url is None:
            raise ConfigError(f"{self.model} needs a base URL: pass one, or set {self.preset.url_variable}")
        check_url(base_url := base_url.strip(), "the base URL")
        parts = urlsplit(base_url)
        path = parts.path.rstrip("/").removesuffix(self.format.path)
        self._base = parts._replace(path=_with_version(path, self.preset), fragment="")
        self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{self._base.path}"
        """The base URL, with nothing that could be a secret."""
        self._at_vendor = self.preset.host is None or parts.hostname == urlsplit(self.preset.host).hostname

    def new_decoder(self) -> Decoder:
        return self.format.decoder(**self.size_limits)

    def body(self, turns: Conversation, params: Mapping[str, Any]) -> Body:
        if self._at_vendor and self.preset.renamed:
            params = {self.preset.renamed.get(name, name): value for name, value in params.items()}
        return self.format.body(self.name, turns, params, self.preset.body)

    def request(self, body: Body | None, *, under: str = "", version: str | None = None) -> Request:
        """A request to the format's path, or to what lies `under` it. With no body, a GET."""
        model = quote(self.name.removeprefix("models/"), safe="")
        path, _, query = (self.format.path.format(model=model) + under).partition("?")
        base = self._base.path if version is None else f"{_VERSION.sub('', self._base.path)}/{version}"
        url = self._base._replace(path=base + path, query="&".join(filter(None, (self._base.query, query))))
        return Request(url.geturl(), None if body is None else encode(body), self.connection)


def encode(body: object) -> bytes:
    try:
        return msgspec.json.encode(body)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"the request cannot be written as JSON: {error}") from None


def _with_version(path: str, preset: Preset) -> str:
    if _VERSION.search(path):
        return path
    unversioned = _VERSION.sub("", preset.path)
    if unversioned and path.endswith(unversioned):
        return path.removesuffix(unversioned) + preset.path
    # Under any other path, OpenAI's SDK takes a base URL as it is, and gateways rely on that.
    return path + preset.path if preset.sdk_adds_path or not path else path


def _is_local(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".localhost", ".local", ".internal"))
