"""Sources that survive failed attempts: each has routes, and the retry loop runs them."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..errors import ConfigError
from ..policies import Limits, Retry, Timeouts
from ..policies.retry import NO_RETRY
from ..policies.tickets import Prober
from ..policies.timeouts import NO_TIMEOUTS
from .driver import drive
from .loop import RetryLoop
from .probe import send_probe
from .route import FactoryRoute, OnRetry, Policy, ResumeFactory, Route, make_policy
from .source import Factory, Sink, Source

_ONE_ATTEMPT = Policy(NO_RETRY, NO_TIMEOUTS)


class Resumable(Source):
    """A source that tries its routes in order."""

    @abstractmethod
    def routes(self, sink: Sink) -> Sequence[Route]:
        """New ones for each run."""

    async def run(self, sink: Sink) -> None:
        await RetryLoop(self.routes(sink), sink).run()


class _Factories(Resumable):
    def __init__(
        self,
        start: Factory,
        resume: ResumeFactory | None,
        policy: Policy,
        limits: Limits | None = None,
        fallbacks: Sequence[Resumable] = (),
        prober: Prober | None = None,
    ) -> None:
        self._first = (_checked(start), resume, policy, limits, prober)
        self._fallbacks = fallbacks

    def routes(self, sink: Sink) -> Sequence[Route]:
        first = FactoryRoute(*self._first)
        others = [route for source in self._fallbacks for route in source.routes(sink)]
        for route in others:
            route.policy = route.policy.under(first.policy)
        return [first, *others]


def resumable(
    start: Factory,
    resume: ResumeFactory | None = None,
    *,
    retry: Retry | None = None,
    timeouts: Timeouts | None = None,
    limits: Limits | None = None,
    probe: Factory | None = None,
    fallback: Sequence[Factory | Source] = (),
    hedge: float | None = None,
    on_retry: OnRetry | None = None,
) -> Source:
    """Make a source of your own survive failed attempts.

    Args:
        start: Returns an async iterable of chunks: a whole answer, ending in `Done()`.
        resume: Takes an `Attempt`, and yields only what follows its `text_so_far`. Without it, or while
            there is no text, a retry calls `start` again.
        retry: When to try again, and how often.
        timeouts: How long to wait for the first chunk, between chunks, and in all.
        limits: Share one between sources that use the same endpoint, so that they slow down together.
        probe: Like `start`, for a tiny request that has no reason to fail. With `limits`, it tells an outage
            from bad prompts.
        fallback: Factories or sources to try in order when this one fails. Each uses these options, unless
            it has its own.
        hedge: Race a second request if no chunk has come after this many seconds.
        on_retry: Called with an `Attempt` before each retry. It may be async.
    """
    policy = make_policy(retry, timeouts, hedge, on_retry)
    prober = None
    if probe:
        if limits is None:
            raise ConfigError("probe= needs limits=Limits(), shared by all sources that use the endpoint")
        prober = partial(send_probe, partial(drive, _checked(probe)), limits, policy.timeouts)
    return _Factories(start, resume, policy, limits, [_as_fallback(each) for each in fallback], prober)


def _as_fallback(source: Source | Factory) -> Resumable:
    if not isinstance(source, Source):
        return _Factories(source, None, make_policy())
    if not isinstance(source, Resumable):
        raise ConfigError("a fallback must be a factory, resumable(...) or a Client's source(...)")
    return source


def as_source(source: Source | Factory) -> Source:
    """A bare factory gets one attempt and no time limits."""
    return source if isinstance(source, Source) else _Factories(source, None, _ONE_ATTEMPT)


def _checked(factory: Any) -> Factory:
    if isinstance(factory, Source):
        raise ConfigError("this source already retries; give retry= and timeouts= to its Client instead")
    if not callable(factory):
        raise TypeError(
            f"expected a factory, not {type(factory).__name__}: pass the function itself, or "
            "`lambda: ...`, so that it can be called once there is a slot, and again for a retry"
        )
    checked: Factory = factory
    return checked
