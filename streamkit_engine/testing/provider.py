"""Decide what each request gets: a refusal, a fault or a reply. Runs on the simulator's own loop."""

import re
from collections import OrderedDict
from dataclasses import asdict, dataclass, field, replace
from time import monotonic
from typing import TypeVar

from . import answers, schedule
from .background import BackgroundRun
from .connections import Connections
from .conversation import Refusal, Request
from .faults import CUTS, QUIRKS, Fault, FaultKind
from .formats import format_for
from .formats.base import Format
from .formats.openai_responses import OpenAIResponses, response_id
from .http import Channel, HTTPRequest, dump
from .limits import Limits, retry_after_headers
from .options import Options
from .pacer import Pacer
from .playback import Playback, Script, cut_point, simulated_refusal
from .records import RecordedRequest, Statistics
from .seeding import digest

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
_HTML = b"<!DOCTYPE html>\n<html><body><h1>Please sign in to the network</h1></body></html>\n"


@dataclass
class _Exchange:
    channel: Channel
    http: HTTPRequest
    record: RecordedRequest
    headers: dict[str, str] = field(default_factory=dict)

    def respond(self, status: int, body: bytes) -> None:
        self.record.status = status
        self.channel.respond(status, body, self.headers)

    def refuse(self, refusal: Refusal, *, status: int | None = None) -> None:
        format = format_for(self.http.path) or Format
        self.respond(status or refusal.status, dump(format.error(refusal)))


class Provider:
    def __init__(self, options: Options) -> None:
        self.requests: list[RecordedRequest] = []
        self.crash: BaseException | None = None
        self._options = options
        self._counts = Statistics()
        self.connections = Connections(options, self._counts, self._handle)
        self._limits = Limits(options, monotonic())
        self._pacer = Pacer()
        self._playing: set[Playback] = set()
        self._attempts: OrderedDict[int, int] = OrderedDict()
        self._runs: OrderedDict[str, BackgroundRun] = OrderedDict()
        self._outage_until = 0.0
        self._outage_resets = False

    def statistics(self) -> Statistics:
        counts = self._counts
        running = sum(map(self._tokens_generated, self._playing))
        return replace(
            counts,
            tokens_generated=counts.tokens_generated + running,
            streams_open=len(self._playing),
            max_lag=self._pacer.max_lag,
            requests_per_prompt=dict(counts.requests_per_prompt),
        )

    def outage(self, seconds: float, how: str = "503") -> None:
        if how not in ("503", "reset"):
            raise ValueError(f"how must be '503' or 'reset', not {how!r}")
        self._outage_until, self._outage_resets = monotonic() + seconds, how == "reset"
        for playback in list(self._playing) if seconds > 0 else ():
            playback.cut()

    def _handle(self, channel: Channel, http: HTTPRequest) -> None:
        record = RecordedRequest(
            http.method, http.target, http.headers, monotonic(), channel.link.number, channel.version
        )
        exchange = _Exchange(channel, http, record)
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

    def _control(self, exchange: _Exchange) -> None:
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

    def _serve(self, exchange: _Exchange) -> None:
        http, record = exchange.http, exchange.record
        exchange.channel.link.served = True
        self._counts.requests += 1
        if self._options.record:
            self.requests.append(record)
        record.body = http.json
        if record.time < self._outage_until:
            self._counts.refusals += 1
            if not self._outage_resets:
                raise simulated_refusal(503)
            exchange.channel.link.transport.reset()
            return
        self._check_key(http)
        format = format_for(http.path)
        if format and (http.method == "POST" or http.path.endswith("/sse")):
            self._generate(exchange, format(http, self._options))
        elif (match := _BACKGROUND_PATH.search(http.path)) and http.method == ("POST" if match[2] else "GET"):
            self._revisit(exchange, match[1])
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

    def _generate(self, exchange: _Exchange, format: Format) -> None:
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
        if fault and self._fail_early(exchange, fault):
            return
        background = isinstance(format, OpenAIResponses) and bool(request.body.get("background"))
        self._distort(generation, fault, rewording=not background)
        first_due = now + schedule.first_token_delay(options, request)
        interval = 1 / options.tokens_per_second if options.tokens_per_second else 0
        script = Script(format, generation, format.steps(generation), generation.deltas, first_due, interval)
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

    def _revisit(self, exchange: _Exchange, id: str) -> None:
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
        if not (fault and self._fail_early(exchange, fault)):
            script = run.replay(int(cursor))
            script.generation = replace(script.generation, quirks=self._quirks(fault))
            self._play(exchange, script, fault)

    def _cancel(self, run: BackgroundRun, now: float) -> None:
        self._counts.cancellations += 1
        if run.cancelled_at is None and (unmade := run.script.deltas - run.generated(now)):
            run.cancelled_at = now
            self._counts.tokens_generated -= unmade
            for playback in list(self._playing):
                if playback.script.generation.id == run.script.generation.id:
                    playback.end()

    def _identify(self, exchange: _Exchange, request: Request) -> None:
        prompt = exchange.record.prompt = request.prompt
        request.is_probe = "x-streamkit-probe" in exchange.http.headers
        request.attempt = self._attempts.get(hash(prompt), 0) + 1
        if self._options.record:
            per_prompt = self._counts.requests_per_prompt
            per_prompt[prompt] = per_prompt.get(prompt, 0) + 1

    def _admit(self, exchange: _Exchange, tokens: int) -> None:
        now = exchange.record.time
        wait = self._limits.admit(tokens, now)
        exchange.headers |= self._limits.headers(now)
        if wait:
            self._counts.refusals += 1
            if self._options.limit_retry_after:
                exchange.headers |= retry_after_headers(wait)
            raise simulated_refusal(429)

    def _begin_attempt(self, exchange: _Exchange, request: Request) -> Fault | None:
        """Only now is the attempt counted, so that a refused request uses up no scripted fault."""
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

    def _fail_early(self, exchange: _Exchange, fault: Fault) -> bool:
        """Commit the fault if it is one that takes the place of the reply."""
        exchange.headers |= retry_after_headers(fault.retry_after)
        match fault.kind:
            case FaultKind.STATUS:
                exchange.refuse(simulated_refusal(fault.status or 500))
            case FaultKind.QUOTA:
                message = "You exceeded your current quota. (simulated)"
                exchange.refuse(Refusal(fault.status or 429, message, code="insufficient_quota"))
            case FaultKind.ERROR_BODY:
                exchange.refuse(simulated_refusal(fault.status or 500), status=200)
            case FaultKind.HTML_BODY:
                exchange.headers["content-type"] = "text/html"
                exchange.respond(fault.status or 200, _HTML)
            case FaultKind.EMPTY_BODY:
                exchange.headers["content-type"] = "text/event-stream"
                exchange.respond(fault.status or 200, b"")
            case FaultKind.REDIRECT:
                exchange.headers["location"] = fault.location or exchange.http.target
                exchange.respond(fault.status or 307, b"")
            case FaultKind.STALE_CONNECTION:
                exchange.channel.refuse()
            case _:
                return False
        return True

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

    def _play(self, exchange: _Exchange, script: Script, fault: Fault | None) -> None:
        exchange.record.status = 200
        playback = Playback(exchange.channel, script, fault, exchange.record, self._pacer, self._played)
        self._playing.add(playback)
        self._counts.peak_streams = max(self._counts.peak_streams, len(self._playing))
        playback.start(exchange.headers)

    def _played(self, playback: Playback) -> None:
        self._playing.remove(playback)
        self._counts.tokens_generated += self._tokens_generated(playback)

    def _tokens_generated(self, playback: Playback) -> int:
        """A background run is counted once, when it starts, however often it is replayed."""
        return 0 if response_id(playback.script.generation) in self._runs else playback.record.tokens_sent
