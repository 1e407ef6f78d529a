"""Decide what each request gets: a refusal, a fault or a reply. Runs on the simulator's own loop."""

import re
from collections import OrderedDict
from dataclasses import asdict, replace
from time import monotonic
from typing import Literal, TypeVar, get_args

from . import answers, schedule
from .background import BackgroundRun
from .cache import PrefixCache
from .connections import Connections
from .conversation import Refusal, Request
from .exchange import Exchange
from .faults import CUTS, QUIRKS, Fault, FaultKind
from .formats import format_for, model_list
from .formats.base import Format
from .formats.openai_responses import OpenAIResponses, response_id
from .http import Channel, HTTPRequest, dump
from .limits import Limits, retry_after_headers
from .options import Options
from .playback import Playback, Script, cut_point, simulated_refusal
from .records import RecordedRequest, Statistics
from .seeding import digest
from .stage import Stage

K = TypeVar("K")
V = TypeVar("V")

_REMEMBERED = 20_000  # prompts and background runs, when not recording
_BACKGROUND_PATH = re.compile(r"/responses/([^/]+)(/cancel)?$")
_CONTROLS = {
    ("GET", "/stats"): "",
    ("POST", "/outage"): '{"seconds": 5, "how": "503"}',
    ("POST", "/disrupt"): '{"how": "goaway", "connection": 1}',
}
"""The paths for whoever runs the simulator, each with an example of its body."""

Outage = Literal["503", "reset", "cut"]
_CUT_AFTER_FIRST_TOKEN = Fault(FaultKind.RESET, after=1)


class Provider:
    def __init__(self, options: Options) -> None:
        self.requests: list[RecordedRequest] = []
        self.crash: BaseException | None = None
        self._options = options
        self._counts = Statistics()
        self.connections = Connections(options, self._counts, self._handle)
        self._limits = Limits(options, monotonic())
        self._stage = Stage(options.max_running, self._counts)
        self._cache = PrefixCache() if options.prefix_cache else None
        self._attempts: OrderedDict[int, int] = OrderedDict()
        self._runs: OrderedDict[str, BackgroundRun] = OrderedDict()
        self._outage_until = 0.0
        self._outage: Outage = "503"

    def statistics(self) -> Statistics:
        counts, stage = self._counts, self._stage
        return replace(
            counts,
            tokens_generated=counts.tokens_generated + stage.tokens_of_open_replies(),
            streams_open=len(stage.open),
            streams_queued=len(stage.queued),
            max_lag=stage.pacer.max_lag,
            requests_per_prompt=dict(counts.requests_per_prompt),
        )

    def outage(self, seconds: float, how: Outage = "503") -> None:
        if how not in get_args(Outage):
            raise ValueError(f"how must be one of {get_args(Outage)}, not {how!r}")
        self._outage_until, self._outage = monotonic() + seconds, how
        for playback in list(self._stage.open) if seconds > 0 else ():
            playback.cut()

    def _handle(self, channel: Channel, http: HTTPRequest) -> None:
        record = RecordedRequest(
            http.method, http.target, http.headers, monotonic(), channel.link.number, channel.version
        )
        exchange = Exchange(channel, http, record)
        try:
            if (http.method, http.path) in _CONTROLS:
                self._control(exchange)
            else:
                self._serve(exchange)
        except Refusal as refusal:
            exchange.refuse(refusal)
        except BaseException as error:  # the test's own function failed, perhaps by pytest.fail()
            self.crash = self.crash or error
            exchange.headers["x-should-retry"] = "false"
            exchange.refuse(Refusal(500, f"The simulator failed: {error!r}"))

    def _control(self, exchange: Exchange) -> None:
        http = exchange.http
        self.connections.discount(exchange.channel.link)
        try:
            if http.path == "/outage":
                self.outage(**http.json)
            elif http.path == "/disrupt":
                self.connections.disrupt(**http.json)
        except (TypeError, ValueError) as error:
            raise Refusal(400, f"Send {_CONTROLS[http.method, http.path]}: {error}") from error
        exchange.respond(200, dump(asdict(self.statistics())))

    def _serve(self, exchange: Exchange) -> None:
        http, record = exchange.http, exchange.record
        exchange.channel.link.served = True
        self._counts.requests += 1
        if self._options.record:
            self.requests.append(record)
        record.body = http.json
        if record.time < self._outage_until and self._outage != "cut":
            self._counts.refusals += 1
            if self._outage == "503":
                raise simulated_refusal(503)
            exchange.channel.link.transport.reset()
            return
        self._check_key(http)
        format = format_for(http.path)
        if format and (http.method == "POST" or http.path.endswith("/sse")):
            self._generate(exchange, format(http, self._options))
        elif (match := _BACKGROUND_PATH.search(http.path)) and http.method == ("POST" if match[2] else "GET"):
            self._revisit(exchange, match[1])
        elif http.method == "GET" and http.path.endswith("/models"):
            names = ["simulated"] if self._options.models is None else list(self._options.models)
            exchange.respond(200, dump(model_list(http, names)))
        else:
            raise Refusal(404, f"Invalid URL ({http.method} {http.path})")

    def _check_key(self, http: HTTPRequest) -> None:
        if self._options.api_key is None:
            return
        offered = [http.headers.get(name) for name in ("x-api-key", "api-key", "x-goog-api-key")]
        offered += [http.headers.get("authorization", "").removeprefix("Bearer "), http.query.get("key")]
        if self._options.api_key not in offered:
            key = next(filter(None, offered), None)
            raise Refusal(401, f"Incorrect API key provided: {key}." if key else "No API key was provided.")

    def _generate(self, exchange: Exchange, format: Format) -> None:
        options, request, now = self._options, format.request, exchange.record.time
        self._identify(exchange, request)
        if (
            options.models is not None
            and request.model not in list(options.models)
            and request.format != "sse"
        ):
            raise Refusal(404, f"The model `{request.model}` does not exist.", code="model_not_found")
        generation = answers.generate(options, request, digest(options.seed, self._counts.requests, now))
        format.adapt(generation)
        self._admit(exchange, generation.input_tokens + generation.output_tokens)
        fault = self._begin_attempt(exchange, request)
        if fault and exchange.fail_early(fault):
            return
        self._counts.input_tokens += generation.input_tokens
        if self._cache:
            generation.cached_tokens = self._cache.read(request)
            self._counts.cached_tokens += generation.cached_tokens
        background = isinstance(format, OpenAIResponses) and bool(request.body.get("background"))
        self._distort(generation, fault, rewording=not background)
        first_due = now + schedule.first_token_delay(options, request)
        interval = 1 / options.tokens_per_second if options.tokens_per_second else 0
        steps = format.steps(generation)
        script = Script(format, generation, steps, generation.deltas, first_due, interval, background)
        streamed = request.stream and not (fault and fault.kind == FaultKind.NOT_STREAMED)
        if background or not streamed:
            self._counts.tokens_generated += generation.deltas
        if background and isinstance(format, OpenAIResponses):
            self._remember(self._runs, response_id(generation), BackgroundRun(format, replace(script)))
        if streamed:
            self._play(exchange, script, fault)
        elif fault and fault.kind in CUTS:
            exchange.channel.transport.reset()
        elif background and isinstance(format, OpenAIResponses) and not request.stream:
            exchange.respond(200, dump(format.unfinished(generation, "queued")))
        else:
            exchange.record.tokens_sent = generation.deltas
            exchange.respond(200, dump(format.whole(generation)))

    def _revisit(self, exchange: Exchange, id: str) -> None:
        """Cancel, poll or rejoin a background response."""
        http, now = exchange.http, exchange.record.time
        if (run := self._runs.get(id)) is None:
            raise Refusal(404, f"Response with id {id!r} not found.")
        if http.method == "POST":
            self._cancel(run, now)
        if http.query.get("stream", "").lower() != "true":
            exchange.respond(200, dump(run.snapshot(now)))
            return
        if self._options.background_expired or run.cancelled_at:
            reason = "was cancelled" if run.cancelled_at else "is more than 5 minutes old"
            raise Refusal(400, f"This response can no longer be streamed because it {reason}.")
        cursor = http.query.get("starting_after", "-1")
        if not re.fullmatch(r"-1|\d{1,18}", cursor):
            raise Refusal(400, "starting_after must be a sequence number.")
        self._identify(exchange, run.format.request)
        fault = self._begin_attempt(exchange, run.format.request)
        if not (fault and exchange.fail_early(fault)):
            script = run.replay(int(cursor))
            script.generation = replace(script.generation, quirks=self._quirks(fault))
            self._play(exchange, script, fault)

    def _cancel(self, run: BackgroundRun, now: float) -> None:
        self._counts.cancellations += 1
        if run.cancelled_at is None and (unmade := run.script.deltas - run.generated(now)):
            run.cancelled_at = now
            self._counts.tokens_generated -= unmade
            for playback in list(self._stage.open):
                if playback.script.generation.id == run.script.generation.id:
                    playback.end()

    def _identify(self, exchange: Exchange, request: Request) -> None:
        prompt = exchange.record.prompt = request.prompt
        request.is_probe = "x-streamkit-probe" in exchange.http.headers
        request.attempt = self._attempts.get(hash(prompt), 0) + 1
        if self._options.record:
            per_prompt = self._counts.requests_per_prompt
            per_prompt[prompt] = per_prompt.get(prompt, 0) + 1

    def _admit(self, exchange: Exchange, tokens: int) -> None:
        now = exchange.record.time
        wait = self._limits.admit(tokens, now)
        exchange.headers |= self._limits.headers(now)
        if wait:
            self._counts.refusals += 1
            if self._options.limit_retry_after:
                exchange.headers |= retry_after_headers(wait)
            raise simulated_refusal(429)

    def _begin_attempt(self, exchange: Exchange, request: Request) -> Fault | None:
        """Only now is the attempt counted, so that a refused request uses up no scripted fault."""
        if exchange.record.time < self._outage_until:
            self._counts.refusals += 1
            exchange.record.fault = FaultKind.RESET
            return _CUT_AFTER_FIRST_TOKEN
        self._remember(self._attempts, hash(request.prompt), request.attempt)
        if fault := schedule.choose_fault(self._options, request):
            exchange.record.fault = FaultKind(fault.kind)
            self._counts.faults += 1
        return fault

    def _remember(self, table: OrderedDict[K, V], key: K, value: V) -> None:
        table[key] = value
        table.move_to_end(key)
        if len(table) > _REMEMBERED and not self._options.record:
            table.popitem(last=False)

    def _quirks(self, fault: Fault | None) -> frozenset[str]:
        return QUIRKS.intersection([*self._options.quirks, fault and fault.kind])

    def _distort(self, generation: answers.Generation, fault: Fault | None, *, rewording: bool) -> None:
        generation.quirks = self._quirks(fault)
        if FaultKind.SPLIT_SURROGATES in generation.quirks:
            generation.text = answers.split_surrogates(generation.text)
        if fault and rewording and fault.kind == FaultKind.DIFFERENT_RETRY:
            answers.reword(generation, cut_point(fault, generation.deltas))
        if fault and rewording and fault.kind == FaultKind.SHORTER_RETRY:
            answers.run_on(generation)

    def _play(self, exchange: Exchange, script: Script, fault: Fault | None) -> None:
        exchange.record.status = 200
        stage = self._stage
        playback = Playback(exchange.channel, script, fault, exchange.record, stage.pacer, stage.ended)
        stage.play(playback, exchange.headers)
