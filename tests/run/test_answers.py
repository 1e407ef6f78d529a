"""Validated answers, and what they cost."""

import csv
import json
import os
import random
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from streamkit_engine import Usage
from streamkit_engine.batch.prices import Prices

SCHEMA = {
    "type": "object",
    "properties": {"label": {"enum": ["good", "bad"]}, "score": {"type": "integer"}},
    "required": ["label", "score"],
}
VALID = '{"label": "good", "score": 3}'
PER_TOKEN = ["--price", "1000,2000"]  # a tenth and a fifth of a cent


def learns_once(request):
    first = request.messages[0].text
    return VALID if first == "right" or (first == "learns" and len(request.messages) > 1) else '{"label": 1}'


@pytest.mark.parametrize("route", ["file", "type", "param", "column"])
def test_a_row_that_asks_for_a_schema_is_done_only_if_it_fits(here, route):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    Path("job_types.py").write_text("import msgspec\nclass Label(msgspec.Struct):\n label: str\n score: int")
    asking = {"type": "json_schema", "json_schema": {"name": "label", "schema": SCHEMA}}
    options = {
        "file": ["--schema", "schema.json"],
        "type": ["--schema", "job_types:Label"],
        "param": ["--param", f"response_format={json.dumps(asking)}"],
    }.get(route, [])
    sim = here.serve(reply=learns_once)
    own = {"response_format": asking} if route == "column" else {}
    here.write(
        [
            {"prompt": prompt, "label": "gold", "output": "mine", **own}
            for prompt in ("right", "learns", "never")
        ]
    )
    assert "2 done, 1 failed" in here.run(*options).err
    right, learns, never = here.read()
    assert (learns["text"], learns["output"], learns["attempts"]) == (VALID, json.loads(VALID), 2)
    assert (never["error"]["type"], never["output"], right["input_output"]) == ("InvalidOutput", None, "mine")
    assert any("That answer is invalid" in request.prompt for request in sim.requests)
    here.run(*options, "--store", "out.jsonl.journal", output="out.csv")
    with open("out.csv") as file:
        cells = next(csv.DictReader(file))
    assert (cells["output.label"], cells["output.score"], cells["label"]) == ("good", "3", "gold")


def test_a_column_named_output_keeps_its_name_where_the_job_has_no_such_field(here):
    here.serve()
    here.write([{"prompt": "one", "output": "mine", "sample": 4}])
    here.run()
    assert (here.read()[0]["output"], here.read()[0]["sample"]) == ("mine", 4)


@pytest.mark.parametrize(
    "schema", ["absent.json", "{oops", '{"type": "thing"}', '{"$ref": "http://127.0.0.1:9/s"}']
)
def test_a_bad_schema_is_refused_before_any_request(here, schema):
    here.serve()
    here.write(["one"])
    assert (here.run("--schema", schema).code, here.asked()) == (2, [])


def test_cost_covers_every_attempt_and_says_what_cuts_wasted_or_continuing_saved(here):
    here.serve(tokens=20, faults=lambda r: "reset" if (r.prompt, r.attempt) == ("cut", 1) else None)
    here.write(["whole", "cut"])
    ended = here.run(*PER_TOKEN, "--resume", "restart")
    whole, cut = here.read()
    assert whole["cost"] == pytest.approx(whole["usage"]["input_tokens"] * 0.001 + 20 * 0.002)
    usage = cut["usage"]
    assert (usage["estimated_output_tokens"], "estimated_output_tokens" in whole["usage"]) == (10, False)
    assert cut["cost"] == pytest.approx(
        (usage["input_tokens"] + usage["estimated_input_tokens"]) * 0.001 + 0.06
    )
    wasted = usage["estimated_input_tokens"] * 0.001 + 0.02
    assert f"Cost: about ${whole['cost'] + cut['cost']:.4f}; cuts wasted ${wasted:.4f}" in ended.err
    here.serve(tokens=20, faults=["reset"])
    assert "continuing saved $0.0400" in here.run(*PER_TOKEN, "--resume", "prefill", output="other.jsonl").err


def test_an_answer_whose_tokens_were_not_reported_is_not_free(here):
    here.serve(tokens=20)
    here.write(["one"])
    here.run(*PER_TOKEN, "--param", 'stream_options={"include_usage": false}')
    [row] = here.read()
    assert (row["usage"]["estimated_output_tokens"], row["cost"] >= 0.04) == (20, True)


def test_an_unknown_price_is_null_and_a_cost_limit_then_refuses_to_start(here):
    here.serve()
    here.write(["one"])
    ended = here.run("--max-cost", "5")
    assert (ended.code, "price of openai:any" in ended.err, here.asked()) == (2, True, [])
    assert ("Cost" in here.run().err, here.read()[0]["cost"]) == (False, None)
    here.run("--model", "openai:any", "--model", "openai:other", "--price", "openai:other=1,1")
    assert [row["cost"] is None for row in here.read()] == [True, False]


def test_listed_prices_agree_with_the_librarys_own_sums():
    genai_prices, chance = pytest.importorskip("genai_prices"), random.Random(1)
    from genai_prices.data import providers

    presets = {
        "openai": "openai",
        "anthropic": "anthropic",
        "google": "gemini",
        "deepseek": "deepseek",
        "x-ai": "xai",
    }
    prices, now, compared = Prices({}, []), time.time(), 0
    for provider in (each for each in providers if each.id in presets):
        for model in provider.models:
            read, tier = chance.choice([900, 128_000, 200_001, 500_000]), chance.choice(["default", "flex"])
            rates = prices.rates(
                f"{presets[provider.id]}:{model.id}", None, now, read, {"service_tier": tier}
            )
            if rates:
                theirs = genai_prices.calc_price(
                    genai_prices.Usage(
                        input_tokens=read, output_tokens=70, cache_read_tokens=500, cache_write_tokens=60
                    ),
                    model.id,
                    provider_id=provider.id,
                    genai_request_timestamp=datetime.fromtimestamp(now, UTC),
                    price_context={"service_tier": tier},
                )
                ours = rates.of(Usage(read, 70, cached_tokens=500, cache_write_tokens=60))
                assert ours == pytest.approx(float(theirs.total_price)), model.id
                compared += 1
    assert compared > 50
    assert prices.rates("vllm:gpt-6.1-sol", "http://127.0.0.1:8000/v1", now, 1, {}) is None


def test_a_cost_limit_is_kept_and_the_next_run_carries_on(here):
    here.serve(tokens=20)
    here.write([f"prompt {number}" for number in range(100)])
    ended = here.run(*PER_TOKEN, "--max-cost", "1")
    assert (ended.code, "--max-cost is $1.00" in ended.err) == (1, True)
    assert 0.9 < sum(row["cost"] for row in here.read()) <= 1
    assert {row["status"] for row in here.read()} == {"done", "pending"}
    assert (here.run(*PER_TOKEN, "--max-cost", "10").code, len(here.asked())) == (0, 100)


def test_a_refused_model_leaves_the_whole_sum_to_the_others(here):
    here.serve(tokens=20, models=["any"])
    here.write([f"prompt {number}" for number in range(100)])
    models = ["--model", "openai:typo", "--model", "openai:any", "--concurrency", "1", "--max-tokens", "20"]
    assert here.run(*models, *PER_TOKEN, "--max-cost", "0.5").code == 1
    assert 0.45 < sum(row["cost"] for row in here.read()) <= 0.5


def test_a_cost_limit_stops_an_answer_that_runs_on(here):
    sim = here.serve(tokens=100_000, tokens_per_second=1000)
    here.write(["one"])
    assert (here.run(*PER_TOKEN, "--max-cost", "0.1").code, here.read()[0]["status"]) == (1, "pending")
    assert sim.statistics().tokens_generated < 50_000


def test_a_dry_run_sends_and_writes_nothing(here):
    here.serve(tokens=20)
    here.write([{"city": city} for city in ("Oslo", "Lima")])
    job = ["--template", "Describe {city}", "--schema", json.dumps(SCHEMA), *PER_TOKEN, "--max-tokens", "50"]
    ended = here.run(*job, "--dry-run", "--limit", "1")
    assert (ended.code, here.sim.requests, os.listdir()) == (0, [], ["in.jsonl"])
    request = json.loads(ended.out)
    assert request["messages"] == [{"role": "user", "content": "Describe Oslo"}]
    assert request["params"]["response_format"]["json_schema"]["schema"] == SCHEMA
    assert all(part in ended.err for part in ("1 of 1 row left", "at most 50 out", "up to about $0.1"))

    here.serve(reply=lambda request: VALID)
    here.run(*job, "--limit", "1")
    stored = Path("out.jsonl.journal").read_bytes()
    ended = here.run(*job, "--dry-run", "--samples", "2")
    assert all(part in ended.err for part in ("3 of 4 rows left", "and about 12 out"))
    assert (Path("out.jsonl.journal").read_bytes(), len(here.asked())) == (stored, 1)


def test_a_dry_run_finds_a_parameter_that_the_preset_refuses(here, monkeypatch):
    here.serve()
    here.write([{"prompt": "done before", "top_k": 1}, "plain", {"prompt": "new", "top_k": 1}])
    assert here.run("--limit", "1").code == 0
    monkeypatch.setattr("streamkit_engine.providers.address.Address.is_vendors", lambda *_: True)
    ended = here.run("--dry-run")
    assert (ended.code, "line 3: openai:any has no `top_k`" in ended.err) == (2, True)
    assert "1 of 3 rows left to do, and 1 cannot be sent" in here.run("--dry-run", "--keep-going").err
    assert "2 done (1 by an earlier run), 1 failed" in here.run().err
