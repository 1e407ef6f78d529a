import subprocess
import sys

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from streamkit_engine import Done, StreamQueue, Usage
from tests.scripts import script


@pytest.mark.anyio
async def test_spans_and_metrics(monkeypatch):
    spans, reader, tracers = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(trace, "get_tracer", tracers.get_tracer)
    monkeypatch.setattr(metrics, "get_meter", MeterProvider(metric_readers=[reader]).get_meter)

    async with StreamQueue(telemetry=True) as queue:
        with tracers.get_tracer("app").start_as_current_span("job") as job:
            queue.enqueue(script(1, "secret", 2, Usage(5, 7), Done(model="xai:grok")))
        queue.enqueue(script(5, KeyError("secret")))

    _, done, failed = spans.get_finished_spans()
    assert (done.name, done.parent.span_id) == ("chat grok", job.context.span_id)
    assert (done.end_time - done.start_time) / 1e9 == pytest.approx(3, abs=0.01)
    assert (done.attributes["gen_ai.provider.name"], done.attributes["gen_ai.usage.output_tokens"]) == (
        "x_ai",
        7,
    )
    assert failed.attributes["error.type"] == "KeyError"
    assert "secret" not in done.to_json() + failed.to_json()
    recorded = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    assert {
        metric.name: round(sum(point.sum for point in metric.data.data_points)) for metric in recorded
    } == {
        "gen_ai.client.operation.duration": 8,
        "gen_ai.client.operation.time_to_first_chunk": 1,
        "gen_ai.client.token.usage": 12,
    }
    bounds = {metric.unit: metric.data.data_points[0].explicit_bounds for metric in recorded}
    assert (bounds["s"][:3], bounds["s"][-1]) == ((0.01, 0.02, 0.04), 81.92)
    assert (bounds["{token}"][:3], bounds["{token}"][-1]) == ((1, 4, 16), 67108864)


def test_it_is_not_imported_when_off():
    code = "import sys; from streamkit_engine import *; sys.exit('opentelemetry' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
