"""Limits and health, kept apart for each key and model, so that one caller's trouble stops nobody else."""

import hashlib
from collections import OrderedDict
from dataclasses import dataclass
from urllib.parse import urlsplit

from ..adapters.formats.dialect import Dialect
from ..errors import ConfigError
from ..policies import Limits
from ..providers.curl.transfer import Connection
from ..providers.curl.transport import Transport
from ..providers.endpoint import RESUME_MODES, Endpoint
from ..providers.pool import Pool
from ..providers.presets import PRESETS
from ..resume.route import Policy
from .call import KEY_HEADERS, Target
from .question import Question

_MOST_ACCOUNTS = 4096
_SCOPES = "-organization", "-project", "-workspace-id", "-api-key", "-subscription-key", "-authorization"
# Each of these belongs to one request's body, or to a version of the API that our probes may not speak.
_NOT_FOR_PROBES = ("idempotency-key", "content-", "anthropic-version")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a relay makes its attempts. `rpm` and `tpm` are for each key and model."""

    policy: Policy
    resume: str = "auto"
    rpm: float | None = None
    tpm: float | None = None

    def __post_init__(self) -> None:
        if self.resume not in RESUME_MODES:
            raise ConfigError(f"resume must be one of {', '.join(RESUME_MODES)}; got {self.resume!r}")
        self.new_limits()  # which checks them

    def new_limits(self) -> Limits:
        return Limits(rpm=self.rpm, tpm=self.tpm)


class Account:
    """One model, at the members of one pool, under one caller's key."""

    def __init__(self, settings: Settings, transport: Transport, members: int) -> None:
        self._settings, self._transport = settings, transport
        self.limits = settings.new_limits()
        self.limits.serve(members)
        self._pools: dict[Dialect, Pool] = {}

    def pool(self, question: Question, connection: Connection) -> Pool:
        """The endpoints as a `Client` has them, for probes and continuations. Only trouble needs them."""
        if question.dialect not in self._pools:
            endpoints = [self._endpoint(question, each, connection) for each in question.call.targets]
            self._pools[question.dialect] = Pool(
                endpoints, self.limits, self._settings.policy, self._transport
            )
        return self._pools[question.dialect]

    def _endpoint(self, question: Question, target: Target, connection: Connection) -> Endpoint:
        dialect, vendor, resume = question.dialect, question.call.preset, self._settings.resume
        name = question.model or "default"
        preset = PRESETS[vendor].for_model(name) if vendor else None
        if preset is None or preset.format != dialect.format.name or preset.scope:
            if preset and resume == "auto" and not preset.prefill:
                resume = "restart"  # it is no likelier to continue in another vendor's format
            vendor = dialect.format.name  # each format's own vendor has its name
        url = urlsplit(target.url)
        query = "&".join(each for each in url.query.split("&") if each != "alt=sse")
        base_url = url._replace(path=dialect.path.sub("", url.path), query=query).geturl()
        headers = {
            name: value
            for name, value in target.headers
            if value.isascii() and value.isprintable() and not name.startswith(_NOT_FOR_PROBES)
        }
        return Endpoint(f"{vendor}:{name}", base_url, "", headers, resume, self.limits, {}, connection)


class Accounts:
    """Those used most recently."""

    def __init__(self, settings: Settings, transport: Transport) -> None:
        self._settings, self._transport = settings, transport
        self._known: OrderedDict[bytes, Account] = OrderedDict()

    def of(self, question: Question) -> Account:
        targets = question.call.targets
        name = _digest(question)
        account = self._known.pop(name, None) or Account(self._settings, self._transport, len(targets))
        self._known[name] = account
        if len(self._known) > _MOST_ACCOUNTS:
            self._known.popitem(last=False)
        return account


def _digest(question: Question) -> bytes:
    parts: list[object] = [question.model]
    for target in question.call.targets:
        address, _, query = target.url.partition("?")
        parts += (
            question.dialect.path.sub("", address),
            [each for each in query.split("&") if each[:4] == "key="],
        )
        # A key may be refused for one organization, project or workspace, and be good for another.
        parts += [each for each in target.headers if each[0] in KEY_HEADERS or each[0].endswith(_SCOPES)]
    return hashlib.sha256(ascii(parts).encode()).digest()
