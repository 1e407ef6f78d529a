"""OpenTelemetry spans and metrics, under the GenAI conventions. Imported only when asked for."""

import time

import anyio

from ..errors import ConfigError
from ..state import Status
from .stream import Stream

try:
    from opentelemetry import metrics, trace
except ImportError:
    raise ConfigError("telemetry needs OpenTelemetry: pip install 'streamkit-engine[otel]'") from None

# The conventions' buckets. With OpenTelemetry's own, nearly all latencies would share one.
_SECONDS = [0.01 * 2**power for power in range(14)]
_TOKENS = [4.0**power for power in range(14)]
# The conventions are still renaming these, so they stand in one place.
_METRICS = {
    "duration": ("gen_ai.client.operation.duration", "s", _SECONDS),
    "first_chunk": ("gen_ai.client.operation.time_to_first_chunk", "s", _SECONDS),
    "tokens": ("gen_ai.client.token.usage", "{token}", _TOKENS),
}
_PROVIDERS = {
    "openai-responses": "openai",
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "vertex": "gcp.vertex_ai",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}


class Telemetry:
    """A span is made when its stream ends, from the stream's timings, so a chunk costs nothing."""

    def __init__(self) -> None:
        self._tracer = trace.get_tracer("streamkit")
        meter = metrics.get_meter("streamkit")
        self._metrics = {
            key: meter.create_histogram(name, unit, explicit_bucket_boundaries_advisory=buckets)
            for key, (name, unit, buckets) in _METRICS.items()
        }

    def record(self, stream: Stream) -> None:
        # In the context of whoever enqueued the stream, so the span gets that parent.
        stream.context.copy().run(self._record, stream)

    def _record(self, stream: Stream) -> None:
        started, first, finished = stream.timings.started, stream.timings.first_chunk, stream.timings.finished
        if started is None or finished is None:
            return
        labels = {"gen_ai.operation.name": "chat"}
        written_by = stream.state.done.model if stream.state.done else None
        preset, _, model = (written_by or stream.source.model or "").partition(":")
        if model:
            labels |= {"gen_ai.provider.name": _PROVIDERS.get(preset, preset), "gen_ai.request.model": model}
        if stream.status is not Status.DONE:
            labels["error.type"] = type(stream.error).__name__ if stream.error else "Aborted"

        epoch = time.time() - anyio.current_time()
        span = self._tracer.start_span(
            f"chat {model}".strip(),
            kind=trace.SpanKind.CLIENT,
            attributes={**labels, "streamkit.stream.id": stream.id, "streamkit.attempts": stream.attempts},
            start_time=int((epoch + started) * 1e9),
        )
        self._metrics["duration"].record(finished - started, labels)
        if first is not None:
            self._metrics["first_chunk"].record(first - started, labels)
        for kind, tokens in ("input", stream.usage.input_tokens), ("output", stream.usage.output_tokens):
            if tokens:
                span.set_attribute(f"gen_ai.usage.{kind}_tokens", tokens)
                self._metrics["tokens"].record(tokens, {**labels, "gen_ai.token.type": kind})
        if stream.finish_reason:
            span.set_attribute("gen_ai.response.finish_reasons", [stream.finish_reason])
        if stream.error:
            span.set_status(trace.StatusCode.ERROR)
        span.end(int((epoch + finished) * 1e9))
