"""Where an endpoint is: from a base URL, the environment and a preset."""

import ipaddress
import os
import re
from urllib.parse import quote, urlsplit

from ..errors import ConfigError
from .exchange import check_url
from .preset import Preset

_VERSION = re.compile(r"/(v\d\w*|beta)$")
_PLAIN_NAME = re.compile(r"[\w:.-]+", re.ASCII)
_REGION = re.compile(r"[a-z0-9-]+")


class Address:
    """A base URL, completed as the vendor's SDK would complete it."""

    def __init__(self, base_url: str | None, preset: Preset, model: str, request_path: str) -> None:
        base_url = base_url or usual_url(preset)
        if base_url is None:
            variable = preset.variables["region"][0] if preset.host else preset.url_variable
            raise ConfigError(f"{model} needs a base URL: pass one, or set {variable}")
        check_url(base_url := base_url.strip(), "the base URL")
        parts = urlsplit(base_url)
        path = parts.path.rstrip("/").removesuffix(request_path)
        if not (preset.scope and preset.scope.partition("{")[0] in path):
            path = _with_version(path, preset) + _scope(preset, model)
        self._base = parts._replace(path=path, fragment="")
        self.base_url = self._base.geturl()
        self.public = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        """The base URL, with nothing that could be a secret."""

    def url(self, path: str, version: str | None = None) -> str:
        """Of `path`, which may have a query, under the base URL or another `version` of it."""
        path, _, query = path.partition("?")
        base = self._base.path if version is None else f"{_VERSION.sub('', self._base.path)}/{version}"
        query = "&".join(filter(None, (self._base.query, query)))
        return self._base._replace(path=base + path, query=query).geturl()

    def is_at(self, url: str | None) -> bool:
        """Whether it has the scheme, host and port of `url`."""
        return f"{url}/".strip().startswith(f"{self._base.scheme}://{self._base.netloc}/")

    def is_vendors(self, preset: Preset) -> bool:
        """Whether it is the vendor's own. A server that one runs oneself is known by its port."""
        host, own = self._base.hostname or "", urlsplit(preset.host or "")
        if own.port:
            return self._base.port == own.port
        return host == own.hostname or host.endswith(preset.domains)

    @property
    def is_local(self) -> bool:
        host = self._base.hostname or ""
        try:
            return not ipaddress.ip_address(host).is_global
        except ValueError:
            return "." not in host or host.endswith((".localhost", ".local", ".internal"))


def usual_url(preset: Preset) -> str | None:
    """Where the environment and the preset point, if they say enough."""
    if given := os.environ.get(preset.url_variable or ""):
        return given
    if preset.host is None or "{" not in preset.host:
        return preset.host
    region = _setting(preset, "region")
    return region and preset.regional_hosts.get(region, preset.host).format(region=region)


def _setting(preset: Preset, name: str) -> str | None:
    for variable in preset.variables[name]:
        if value := os.environ.get(variable, "").strip():
            # It becomes part of an address that the key is sent to.
            if not (_REGION if name == "region" else _PLAIN_NAME).fullmatch(value):
                raise ConfigError(f"{variable} does not hold the name of a {name}")
            return value
    return preset.usual_region if name == "region" else None


def _scope(preset: Preset, model: str) -> str:
    settings = {}
    for name in re.findall(r"{(\w+)}", preset.scope):
        value = _setting(preset, name)
        if value is None:
            raise ConfigError(f"{model} needs a {name}: set {preset.variables[name][0]}")
        settings[name] = quote(value, safe=":")
    return preset.scope.format_map(settings)


def _with_version(path: str, preset: Preset) -> str:
    if _VERSION.search(path):
        return path
    unversioned = _VERSION.sub("", preset.path)
    if unversioned and path.endswith(unversioned):
        return path.removesuffix(unversioned) + preset.path
    # Under any other path, OpenAI's SDK takes a base URL as it is, and gateways rely on that.
    return path + preset.path if preset.sdk_adds_path or not path else path
