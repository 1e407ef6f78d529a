"""`Client`: sources for a model, over the libcurl transport."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import Any, Literal, Self

import anyio
import msgspec

from ..adapters.decoder import MAX_REPLY_BYTES
from ..adapters.framing import MAX_EVENT_BYTES
from ..attempts import Policy, Resumable
from ..errors import ConfigError
from ..joins import Way
from ..messages import Message
from ..policies import Limits, Retry, Timeouts
from ..routes import Attempt, Route
from ..source import Sink, Source
from .background import BackgroundRoute
from .endpoint import Endpoint
from .formats import Turns
from .route import ClientRoute, probe
from .transport import Transport

_PREFILL_FINDINGS = {
    Way.PREFILL: "continues",
    Way.ECHO: "echoes",
    Way.RESTART: "unsupported",
    None: "unknown",
}


class Client(anyio.AsyncContextManagerMixin):
    """A model, written `preset:name`. Its streams share connections, rate limits and what is known of it.

    A fallback given as a string has its preset's own address and key, or this client's if the preset
    is the same. Give a `Client` (it need not be entered) for any other address or key.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        retry: Retry | None = None,
        timeouts: Timeouts | None = None,
        resume: Literal["auto", "restart", "prefill", "prompt"] = "auto",
        rpm: float | None = None,
        tpm: float | None = None,
        limits: Limits | None = None,
        fallback: "Sequence[str | Client]" = (),
        hedge: float | None = None,
        on_retry: Callable[[Attempt], object] | None = None,
        http2: bool = False,
        batch_reads: bool = True,
        max_event_bytes: int = MAX_EVENT_BYTES,
        max_reply_bytes: int = MAX_REPLY_BYTES,
    ) -> None:
        if limits and (rpm or tpm):
            raise ConfigError("give rpm and tpm either directly or inside limits=, not both")
        self.model = model
        self.limits = limits or Limits(rpm=rpm, tpm=tpm)
        self._policy = Policy(retry or Retry(), timeouts or Timeouts(), hedge, on_retry)
        self._transport = Transport(
            connect_timeout=self._policy.timeouts.connect, http2=http2, batch=batch_reads
        )
        sizes: dict[str, Any] = {"max_event_bytes": max_event_bytes, "max_reply_bytes": max_reply_bytes}
        first = Endpoint(model, base_url, api_key, headers or {}, resume, self.limits, sizes)
        self._endpoints = [first]
        self._simulated = [first] if first.vendor == "sim" and not base_url else []
        for other in [fallback] if isinstance(fallback, str | Client) else fallback:
            if isinstance(other, str):
                same = other.partition(":")[0] == first.vendor
                shared: Any = {"base_url": base_url, "api_key": api_key, "headers": headers} if same else {}
                other = Client(other, resume=resume, **shared, **sizes)
            self._endpoints += other._endpoints
            self._simulated += other._simulated

    def __repr__(self) -> str:
        return f"Client({self.model!r})"

    @property
    def simulated(self) -> bool:
        """Some answers come from the simulator, not from a model."""
        return any(endpoint.vendor == "sim" for endpoint in self._endpoints)

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        with ExitStack() as simulators:
            for endpoint in self._simulated:
                from ..testing import Simulator

                try:
                    simulator = Simulator.profile(endpoint.name, record=False)
                except ValueError as error:
                    raise ConfigError(str(error)) from None
                endpoint.locate(simulators.enter_context(simulator).url)
            async with self._transport:
                yield self

    def source(self, prompt: str | Turns, /, **params: Any) -> Source:
        """A resumable source for a prompt or a list of messages. `params` go into the request's body."""
        turns = [Message("user", prompt)] if isinstance(prompt, str) else prompt
        if not (isinstance(turns, Sequence) and turns and all(isinstance(t, Message | dict) for t in turns)):
            raise ConfigError("a prompt is a string, or a list of one or more messages (dicts or Message)")
        if params.pop("stream", True) is not True or "model" in params:
            raise ConfigError("`model` belongs to the Client, and `stream` is always on")
        for endpoint in self._endpoints:
            if (field := endpoint.format.turns_field) in params:
                raise ConfigError(f"`{field}` would replace the prompt; pass it as the first argument")
        if params.get("background") and self._policy.hedge:
            raise ConfigError("background responses cannot be hedged: the loser would go on running")
        return _ClientSource(self, list(turns), params)

    async def probe_prefill(self) -> str:
        """What the model does with a prefill: `continues`, `echoes`, `unsupported` or `unknown`."""
        return _PREFILL_FINDINGS[await probe(self._transport, self._endpoints[0])]


class _ClientSource(Resumable):
    def __init__(self, client: Client, turns: Turns, params: Mapping[str, Any]) -> None:
        super().__init__(client._policy)
        self.model = client.model
        self._client, self._turns, self._params = client, turns, params

    @property
    def request(self) -> Any:
        return msgspec.to_builtins({"model": self.model, "messages": self._turns, "params": self._params})

    def routes(self, sink: Sink) -> Sequence[Route]:
        routes: list[Route] = []
        for endpoint in self._client._endpoints:
            in_background = self._params.get("background") and endpoint.preset.format == "openai-responses"
            kind = BackgroundRoute if in_background else ClientRoute
            routes.append(kind(self._client._transport, endpoint, self._turns, self._params, sink))
        return routes
