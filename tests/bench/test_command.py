import itertools
import json
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest
from rich.console import Console

from streamkit_engine import Client
from streamkit_engine.bench.load import Level, Load, run_level
from streamkit_engine.cli import main
from streamkit_engine.cli.bench.report import print_report


def command(capsys, name, sim, *options, model="llamacpp:m"):
    code = main([name, "--model", model, "--base-url", sim.url, *options])
    return code, *capsys.readouterr()


def test_a_sweep_gives_a_table_json_and_a_chart(simulator, capsys, tmp_path):
    sim = simulator(tokens=5, tokens_per_second=50, first_token_delay=0.05)
    options = ["--concurrency", "1,4", "--requests", "8", "--json", "-", "--chart", str(tmp_path / "c.svg")]
    code, out, err = command(capsys, "bench", sim, *options, model="vllm:<m>&")
    levels = json.loads(out)["levels"]
    assert code == 0 and "4 at once" in err
    assert [(level["load"]["concurrency"], level["done"]) for level in levels] == [(1, 8), (4, 8)]
    assert (sim.statistics().peak_streams, len({request.prompt for request in sim.requests})) == (4, 16)
    for level in levels:
        assert level["latency"]["p50"] > level["time_to_first_token"]["p50"] >= 0.049
        assert level["tokens_per_second"] * level["seconds"] == pytest.approx(40)
    assert "vllm:<m>&" in ElementTree.parse(tmp_path / "c.svg").getroot().itertext()


def test_a_rate_with_prompts_from_a_file_counts_retries_and_errors(simulator, capsys, tmp_path):
    (tmp_path / "prompts.txt").write_text("cut\nrefused\n")
    sim = simulator(
        faults=lambda request: (
            {"cut": "eof", "refused": 400}.get(request.prompt) if request.attempt == 1 else None
        )
    )
    options = ["--rate", "20", "--requests", "4", "--input", str(tmp_path / "prompts.txt")]
    code, out, _ = command(capsys, "bench", sim, *options)
    assert code == 1 and "retries: 1 Truncated" in out and "errors: 1 HTTP 400" in out


def test_a_bad_key_ends_the_sweep(simulator, capsys):
    sim = simulator(api_key="right")
    code, out, _ = command(capsys, "bench", sim, "--concurrency", "2,4,8", "--requests", "100")
    assert code == 1 and "stopped: HTTP 401" in out and len(sim.requests) <= 4


def test_an_unwritable_file_is_reported_before_any_request(simulator, capsys, tmp_path):
    sim = simulator()
    code, _, err = command(capsys, "bench", sim, "--json", str(tmp_path / "missing" / "x.json"))
    assert (code, sim.requests) == (2, []) and "cannot write" in err


def test_a_second_benchmark_repeats_no_prompt_for_a_cache_to_answer(simulator):
    sim = simulator(tokens=2)
    bench = ["bench", "--model", "vllm:m", "--base-url", sim.url, "--requests", "3"]
    for _ in range(2):
        subprocess.run([sys.executable, "-m", "streamkit_engine", *bench], check=True, capture_output=True)
    assert len({request.prompt for request in sim.requests}) == 6


def test_a_chart_on_standard_output_stands_alone(simulator, capsys):
    _, out, err = command(capsys, "bench", simulator(tokens=2), "--requests", "1", "--chart", "-")
    assert ElementTree.fromstring(out).tag.endswith("svg") and "whole reply" in err


@pytest.mark.parametrize("options", [["--json", "in"], ["--json", "x", "--chart", "./x"]])
def test_the_figures_replace_neither_the_prompts_nor_each_other(
    simulator, capsys, tmp_path, monkeypatch, options
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").write_text("Hello\n")
    code, _, err = command(capsys, "bench", simulator(), "--input", "in", "--requests", "1", *options)
    assert (code, (tmp_path / "in").read_text()) == (2, "Hello\n") and "different files" in err


def test_a_refused_benchmark_leaves_no_file(simulator, capsys, tmp_path):
    code, *_ = command(capsys, "bench", simulator(), "--json", str(tmp_path / "x.json"), model="nope")
    assert (code, list(tmp_path.iterdir())) == (2, [])


@pytest.mark.parametrize(("cpu", "advice"), [(0.01, "the machine is busy"), (0.95, "split the load")])
def test_a_late_client_is_told_whether_it_or_the_machine_is_busy(capsys, cpu, advice):
    level = Level(Load(1), 1, 1, None, None, None, 1, 1, {}, {}, None, False, cpu, 0.008, True)
    print_report(Console(), [level], simulated=False)
    assert advice in capsys.readouterr().out


@pytest.mark.anyio
async def test_at_a_rate_the_wait_for_a_late_client_is_counted(simulator):
    def prompts():
        time.sleep(0.3)  # every request falls due in the first 2 ms of this
        yield from itertools.repeat(("Hello", {}))

    async with Client("vllm:m", base_url=simulator(tokens=2).url) as llm:
        level = await run_level(llm, Load(rate=1000), 3, prompts())
    assert level.latency.p50 >= level.time_to_first_token.p50 >= 0.298
