"""`Client`: sources for a model, over the libcurl transport."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from logging import WARNING
from typing import Any, Literal, Self

import anyio
import msgspec

from ..adapters.decoder import MAX_REPLY_BYTES
from ..adapters.formats.conversation import Conversation
from ..adapters.framing import MAX_EVENT_BYTES
from ..errors import ConfigError
from ..messages import Message
from ..policies import Limits, Retry, Timeouts
from ..queue import Result, open_stream
from ..resume.attempt import Attempt
from ..resume.joins import JoinKind
from ..resume.resumable import Resumable
from ..resume.route import Route, make_policy
from ..resume.source import Sink, Source
from ..runtime.json import snapshot
from ..runtime.log import log
from ..state import prompt_tokens
from .asking import Question
from .background import BackgroundRoute
from .curl.transfer import Connection
from .curl.transport import Transport
from .endpoint import Endpoint
from .pool import Pool, pair_up
from .probe import probe_prefill, probe_thinking
from .routes import CheckpointRoute, ContinuingRoute
from .tokens import Key, with_shared_tokens
from .writer import Params, refuse_several_choices

_TURNS = (Message, dict)
_PREFILL_FINDINGS = {
    JoinKind.PREFILL: "continues",
    JoinKind.ECHO: "echoes",
    JoinKind.RESTART: "unsupported",
    None: "unknown",
}


class Client(anyio.AsyncContextManagerMixin):
    """A model to stream from. Use it with `async with`; its streams share connections and rate limits.

    Args:
        model: `preset:name`, such as `openai:gpt-6.1-sol`, `vllm:my-model` or `sim:flaky`.
        base_url: Instead of the preset's address. A list makes a pool, whose members share the load.
        api_key: Instead of the preset's environment variable. `""` sends none. A list has one key for
            each address, or several keys for one. A key may be a function, sync or async, that returns a
            token. It is called again after a minute, or when the token is refused.
        headers: Sent with every request.
        retry: When to try again, and how often.
        timeouts: How long to wait to connect, for the first chunk, between chunks, and in all.
        resume: How to go on after a cut. `auto` continues where that is sure to be right, and else restarts.
        rpm: Requests a minute, if you know the limit. Without it, the limit is found.
        tpm: Tokens a minute.
        limits: Instead of `rpm` and `tpm`, to share them with other clients.
        fallback: Models to try in order when this one fails. A string has its preset's own address and key,
            or this client's if the preset is the same. A `Client`, which need not be entered, has its own
            options, and takes from this one the `retry`, `timeouts` and `hedge` that it was not given.
        hedge: Race a second request if no token has come after this many seconds.
        on_retry: Called with an `Attempt` before each retry. It may be async.
        finish_reasons: What a server's own finish reasons mean, such as `{"their_word": "stop"}`.
        http2: Share connections between streams: always, never or, with None, once hundreds are open.
        batch_reads: Under load, read tokens after the first once a tick. False costs more CPU.
        max_event_bytes: A larger event fails its stream.
        max_reply_bytes: A larger reply fails its stream.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | Sequence[str] | None = None,
        api_key: Key | Sequence[Key] | None = None,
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
        finish_reasons: Mapping[str, str] | None = None,
        http2: bool | None = None,
        batch_reads: bool = True,
        max_event_bytes: int = MAX_EVENT_BYTES,
        max_reply_bytes: int = MAX_REPLY_BYTES,
    ) -> None:
        if limits and (rpm or tpm):
            raise ConfigError("give rpm and tpm either directly or inside limits=, not both")
        self.model = model
        self.limits = limits or Limits(rpm=rpm, tpm=tpm)
        self._transport = Transport()
        policy = make_policy(retry, timeouts, hedge, on_retry)
        sizes: dict[str, Any] = {"max_event_bytes": max_event_bytes, "max_reply_bytes": max_reply_bytes}
        connection = Connection(timeout=policy.timeouts.connect, http2=http2, batch_reads=batch_reads)
        keys = with_shared_tokens(api_key)
        common: Any = {"size_limits": sizes, "connection": connection, "finish_reasons": finish_reasons}
        endpoints = [
            Endpoint(model, url, key, headers or {}, resume, self.limits, **common)
            for url, key in pair_up(base_url, keys)
        ]
        self._pools = [Pool(endpoints, self.limits, policy, self._transport)]
        for other in [fallback] if isinstance(fallback, str | Client) else fallback:
            if isinstance(other, str):
                same = other.partition(":")[0] == endpoints[0].vendor
                shared: Any = {"base_url": base_url, "api_key": keys, "headers": headers} if same else {}
                alike: Any = {
                    "resume": resume,
                    "timeouts": timeouts,
                    "finish_reasons": finish_reasons,
                    "http2": http2,
                    "batch_reads": batch_reads,
                }
                other = Client(other, **alike, **shared, **sizes)
            self._pools += [
                Pool(pool.endpoints, pool.limits, pool.policy.under(policy), self._transport)
                for pool in other._pools
            ]
        self._endpoints = [endpoint for pool in self._pools for endpoint in pool.endpoints]
        turns_fields = {endpoint.format.turns_field for endpoint in self._endpoints}
        self._reserved = frozenset(("stream", "model", "background", *turns_fields))
        self._passed_over: set[str] = set()

    def __repr__(self) -> str:
        return f"Client({self.model!r})"

    @property
    def addresses(self) -> list[str]:
        """Where its requests may go, fallbacks included, as `Stream.history` writes it. No key is in them."""
        return list(dict.fromkeys(endpoint.address for endpoint in self._endpoints))

    @property
    def simulated(self) -> bool:
        """Some answers come from the simulator, not from a model."""
        return any(endpoint.preset.simulated for endpoint in self._endpoints)

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        with ExitStack() as simulators:
            for endpoint in (each for each in self._endpoints if each.needs_simulator):
                from ..testing import Simulator

                try:
                    simulator = Simulator.profile(endpoint.name, record=False)
                except ValueError as error:
                    raise ConfigError(str(error)) from None
                endpoint.locate(simulators.enter_context(simulator).url)
            async with self._transport:
                yield self

    def source(self, prompt: str | Conversation, /, **params: Any) -> Source:
        """A source for a prompt or a list of messages, to give to a queue. Nothing is sent until it runs.

        `params`, such as `max_tokens`, `system` or `tools`, go into the request. They and the messages are
        copied, so you may go on to change yours.
        """
        if params:
            self._check(params)
            params = snapshot(params)
        if isinstance(prompt, str):
            return _ClientSource(self, [Message("user", prompt)], params)
        if not (isinstance(prompt, Sequence) and prompt and all(isinstance(t, _TURNS) for t in prompt)):
            raise ConfigError("a prompt is a string, or a list of one or more messages (dicts or Message)")
        return _ClientSource(self, snapshot(list(prompt)), params)

    def _check(self, params: dict[str, Any]) -> None:
        refuse_several_choices(params)
        if self._reserved.isdisjoint(params):
            return
        if params.pop("stream", None) not in (True, None) or params.get("model") is not None:
            raise ConfigError("`model` belongs to the Client, and `stream` is always on")
        for endpoint in self._endpoints:
            field = endpoint.format.turns_field
            if params.get(field) is not None:
                raise ConfigError(f"`{field}` would replace the prompt; pass it as the first argument")
        if params.get("background") and any(pool.policy.hedge for pool in self._pools):
            raise ConfigError("background responses cannot be hedged: the loser would go on running")

    def _can_stand_in(self, fallback: Pool, params: Params) -> bool:
        """A fallback that lacks a parameter must neither ignore it, nor stop the others from answering."""
        try:
            for endpoint in fallback.endpoints:
                endpoint.serving(params).writer.settings(params)
        except ConfigError as error:
            if str(error) not in self._passed_over:
                self._passed_over.add(str(error))
                log(WARNING, "fallback.passed_over", model=fallback.endpoints[0].model, reason=str(error))
            return False
        return True

    async def ask(self, prompt: str | Conversation, /, *, output_type: Any = None, **params: Any) -> Result:
        """Ask once, and return the whole answer. A failure that retries do not cure is raised.

        With `output_type`, a JSON Schema or a Python type, the validated value is in `Result.output`.
        Functions among `tools` are run, as by `Agent.ask`; declarations are only offered. Other `params` are
        those of `source`.
        """
        from ..agents import Agent  # not needed for plain streams, whose import should be quick
        from ..agents.output import checked_source

        tools = params.get("tools")
        if output_type is not None or (
            isinstance(tools, list | tuple) and not all(isinstance(each, dict) for each in tools)
        ):
            return await Agent(self).ask(prompt, output_type=output_type, **params)
        async with open_stream(checked_source(self, prompt, params)) as stream:
            return (await stream.wait()).result()

    async def probe_prefill(self) -> str:
        """What the model does with a prefill: `continues`, `echoes`, `unsupported` or `unknown`."""
        return _PREFILL_FINDINGS[await probe_prefill(self._transport, self._endpoints[0])]

    async def probe_thinking(self) -> list[str] | None:
        """Where a cut reply with thinking in it is continued: any of `during` and `after` the thinking.

        It is None if the endpoint could not be reached.
        """
        endpoint = self._endpoints[0]
        ways = {
            when: await probe_thinking(self._transport, endpoint, {}, finished=when == "after")
            for when in ("during", "after")
        }
        is_unreachable = anyio.current_time() < endpoint.next_probe_at
        return None if is_unreachable else [when for when, way in ways.items() if way]


class _ClientSource(Resumable):
    def __init__(self, client: Client, turns: Conversation, params: Params) -> None:
        self.model = client.model
        self._client, self._turns, self._params = client, turns, params

    @property
    def request(self) -> Any:
        return msgspec.to_builtins({"model": self.model, "messages": self._turns, "params": self._params})

    def routes(self, sink: Sink) -> Sequence[Route]:
        client, turns, params = self._client, self._turns, self._params
        question = Question(turns, params, prompt_tokens((turns, params) if params else turns))
        asked = params.get("tools"), params.get("system"), turns
        routes: list[Route] = []
        for pool in client._pools:
            if not (routes and params) or client._can_stand_in(pool, params):
                routes.append(pool.route(partial(_through, pool, question, sink), asked, sink))
        return routes


def _through(pool: Pool, question: Question, sink: Sink, endpoint: Endpoint) -> ContinuingRoute:
    kind, format = ContinuingRoute, endpoint.format.name
    if format == "gemini":
        kind = CheckpointRoute
    elif format == "openai-responses" and question.params.get("background"):
        kind = BackgroundRoute
    return kind(pool.transport, endpoint, pool.policy, question, sink)
