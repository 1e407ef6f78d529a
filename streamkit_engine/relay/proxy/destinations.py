"""Where the proxy sends a request, and with whose key. Only `--to` chooses a host, never the caller."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import SplitResult, parse_qsl, urlsplit

from ...adapters.formats.dialect import Dialect
from ...errors import ConfigError
from ...providers.address import Address, usual_url
from ...providers.presets import PRESETS
from ..call import ANTHROPIC, CHAT, GEMINI, KEY_HEADERS, RESPONSES, Headers, Target

_VERSION = re.compile(r"/(v\d\w*|beta)$")
_NAMES_A_KEY = re.compile(r"key|token|secret|sig|code", re.IGNORECASE)
_UNVERSIONED = "/chat/completions", "/responses", "/models", "/embeddings"


@dataclass(frozen=True, repr=False)
class Destination:
    """One `--to`."""

    preset: str
    url: str | None = None
    key: str | None = None
    """The proxy's own. With None, the caller's is passed on."""

    def __post_init__(self) -> None:
        if self.preset not in PRESETS:
            raise ConfigError(f"--to takes PRESET[@URL][#VARIABLE], and the presets are {', '.join(PRESETS)}")
        if self.key and not (self.key.isascii() and self.key.isprintable()):
            raise ConfigError(f"the key for {self.preset} must be one line of ASCII text")

    def base_url(self, own_port: int) -> SplitResult:
        preset = replace(PRESETS[self.preset], scope="")  # a project is named by the caller's own path
        if not self.url and _is_at(usual_url(preset) or "", own_port):
            preset = replace(preset, url_variable=None)  # it is set to point an SDK at this very proxy
        if not (self.url or usual_url(preset)):
            raise ConfigError(f"{self.preset} needs an address: write --to {self.preset}@URL")
        url = Address(self.url, preset, self.preset, preset.wire_format().path).base_url
        if _is_at(url, own_port):
            raise ConfigError(f"--to {self.preset} is this proxy's own address; choose another --port")
        return urlsplit(url)


def _is_at(url: str, port: int) -> bool:
    return (
        re.match(rf"\s*http://(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1?\]):{port}(/|$)", url, re.I)
        is not None
    )


def _secret(url: SplitResult, key: str | None) -> str:
    """A key may also be written into the address."""
    in_query = (value for name, value in parse_qsl(url.query) if _NAMES_A_KEY.search(name))
    return key or url.password or url.username or next(in_query, "")


@dataclass(repr=False)
class Upstream:
    """The members of one preset, which make a pool."""

    preset: str
    members: list[tuple[SplitResult, str | None]] = field(default_factory=list)

    @property
    def addresses(self) -> list[str]:
        """With nothing that could be a secret."""
        return [f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}" for url, _ in self.members]

    @property
    def holds_a_key(self) -> bool:
        return any(_secret(url, key) for url, key in self.members)

    def targets(self, path: str, query: str, headers: Headers, dialect: Dialect | None) -> list[Target]:
        """Once any member has a key of its own, the caller's goes to none."""
        if any(key for _, key in self.members):
            headers = [each for each in headers if each[0] not in KEY_HEADERS]
            query = "&".join(each for each in query.split("&") if not each.startswith("key="))
        targets = []
        for base, key in self.members:
            whole_query = "&".join(filter(None, (query, base.query)))
            url = base._replace(path=self._path(base.path, path), query=whole_query).geturl()
            targets.append(
                Target(
                    url, [*headers, self._key_header(key, dialect)] if key else headers, _secret(base, key)
                )
            )
        return targets

    def _path(self, base: str, path: str) -> str:
        """The caller's `/v1` stands for the whole of the base URL, and its `/` for that less its version."""
        root = _VERSION.sub("", base)
        if root and path.startswith(f"{root}/"):  # the vendor's own SDK has put that in
            return path
        if path.startswith("/v1/") and not (PRESETS[self.preset].format == "gemini" and "/models" in path):
            return base + path.removeprefix("/v1")
        return (base if path in _UNVERSIONED else root) + path

    def _key_header(self, key: str, dialect: Dialect | None) -> tuple[str, str]:
        name = PRESETS[self.preset].key_header.lower()
        if dialect is CHAT and self.preset == "gemini":  # its imitation of OpenAI takes only this
            name = "authorization"
        return name, f"Bearer {key}" if name == "authorization" else key


class Destinations:
    """With one preset, everything goes to it. With several, each format goes to the one that speaks it."""

    def __init__(self, destinations: Sequence[Destination], own_port: int) -> None:
        upstreams: dict[str, Upstream] = {}
        for each in destinations:
            upstream = upstreams.setdefault(each.preset, Upstream(each.preset))
            upstream.members.append((each.base_url(own_port), each.key))
        self.upstreams = list(upstreams.values())
        self._by_format: dict[str, Upstream] = {}
        for upstream in self.upstreams:
            other = self._by_format.setdefault(PRESETS[upstream.preset].format, upstream)
            if other is not upstream:
                raise ConfigError(
                    f"{other.preset} and {upstream.preset} speak the same format, so a request could be for "
                    "either; run a proxy for each, on ports of their own"
                )

    def speaking(self, dialect: Dialect) -> Upstream | None:
        if len(self.upstreams) == 1:
            return self.upstreams[0]
        return self._meant_for(dialect)

    def is_meant_for(self, dialect: Dialect) -> bool:
        """Whether some preset is known to speak the format."""
        return self._meant_for(dialect) is not None

    def _meant_for(self, dialect: Dialect) -> Upstream | None:
        sibling = {CHAT: RESPONSES, RESPONSES: CHAT}.get(dialect, dialect)
        simulator = next((each for each in self.upstreams if PRESETS[each.preset].simulated), None)
        return (
            self._by_format.get(dialect.format.name) or self._by_format.get(sibling.format.name) or simulator
        )


def family_of(path: str, query: str, headers: Headers) -> Dialect:
    """Whose API a request that asks for no answer belongs to."""
    names = {name for name, _ in headers}
    if "anthropic-version" in names or "x-api-key" in names or path.startswith("/v1/messages"):
        return ANTHROPIC
    has_key_in_query = any(each.startswith("key=") for each in query.split("&"))
    if "x-goog-api-key" in names or has_key_in_query or re.match(r"(/upload)?/v1(beta|alpha)/", path):
        return GEMINI
    return RESPONSES if "/responses" in path else CHAT
