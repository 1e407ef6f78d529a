import json
import signal
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from streamkit_engine.cli import main
from streamkit_engine.cli.bench.report import level_notes
from streamkit_engine.testing import Fault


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
    assert f"vllm:<m>& at {sim.url}" in ElementTree.parse(tmp_path / "c.svg").getroot().itertext()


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
def test_a_late_client_is_told_whether_it_or_the_machine_is_busy(cpu, advice):
    quiet = {"answered_by": {}, "retries": {}, "errors": {}, "first_error": None, "batched": 0}
    level = SimpleNamespace(client_is_bottleneck=True, client_cpu=cpu, client_lag=0.008, **quiet)
    assert advice in next(level_notes(level, simulated=False))


def figures(capsys, sim, *options, model="vllm:m"):
    code, out, err = command(capsys, "bench", sim, "--json", "-", *options, model=model)
    return code, json.loads(out), err


def sent(sim):
    return sorted((request.prompt, request.body["max_tokens"]) for request in sim.requests)


def test_lengths_are_calibrated_and_a_shared_prefix_is_cached(simulator, capsys, tmp_path):
    sim, path = simulator(prefix_cache=True), tmp_path / "records.jsonl"
    lengths = ["--input-tokens", "2000", "--output-tokens", "20-90", "--shared-prefix", "0.75"]
    code, found, err = figures(
        capsys, sim, *lengths, "--requests", "9", "--warmup", "2", "--records", str(path)
    )
    (level,), records = found["levels"], [json.loads(line) for line in path.read_text().splitlines()]
    assert (code, level["done"], len(sim.requests)) == (0, 9, 2 + 2 + 9) and "asked for" not in err
    assert found["calibration"]["tokens_per_word"] == pytest.approx(1.25, abs=0.01)
    assert [record["number"] for record in records] == list(range(1, 10))
    assert len({record["output_tokens"] for record in records}) > 1
    for record in records:
        assert record["input_tokens"] == pytest.approx(2000, abs=3)
        assert record["cached_tokens"] == pytest.approx(1500, abs=17)
        assert 20 <= record["output_tokens"] == record["output_tokens_wanted"] <= 90
    assert level["output_tokens"]["mean"] == pytest.approx(sum(r["output_tokens"] for r in records) / 9)


def test_lengths_that_were_not_met_are_named(simulator, capsys, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
    sim = simulator(tokens=10, faults=lambda request: 400 if request.max_tokens == 16 else None)
    options = ["--input-tokens", "400", "--output-tokens", "99", "--requests", "2"]
    _, _, err = figures(capsys, sim, *options, model="anthropic:m")
    assert "replies had 10 tokens on average, not the 99" in err and "not the 400 asked for" in err
    assert "no usage to calibrate by" in err and not any("ignore_eos" in each.body for each in sim.requests)


def test_the_json_holds_a_command_that_repeats_the_run(simulator, capsys):
    sim = simulator(tokens=2)
    drawn = ["--input-tokens", "200~50", "--output-tokens", "1-9", "--param", "temperature=0.5"]
    drawn += ["--finish-reason", "over=stop", "--no-http2"]
    _, found, _ = figures(
        capsys, sim, *drawn, "--rate", "200,400", "--arrivals", "poisson", "--duration", "0.05"
    )
    first = [each for each in sent(sim) if each[1] != 16]
    assert main(found["command"][1:]) == 0 and "--no-http2" in found["command"]
    assert [each for each in sent(sim) if each[1] != 16] == sorted(first * 2) and len(set(first)) == len(
        first
    )
    assert sim.requests[-1].body["temperature"] == 0.5


def test_a_duration_ends_a_level_and_the_running_requests_count(simulator, capsys):
    sim = simulator(tokens=2, first_token_delay=0.2)
    _, found, _ = figures(capsys, sim, "--concurrency", "2", "--duration", "0.3")
    (level,) = found["levels"]
    assert 1 <= level["done"] == len(sim.requests) <= 4 and level["seconds"] >= 0.3


def test_cut_and_stalled_replies_are_counted_even_when_mended(simulator, capsys, tmp_path):
    faults = {
        "cut": "reset",
        "paused": Fault("stall", seconds=0.7),
        "hung": "silent_stall",
        "refused": 500,
        "fine": None,
    }
    (tmp_path / "in.txt").write_text("\n".join(faults))
    sim = simulator(
        tokens=4, faults=lambda request: faults.get(request.prompt) if request.attempt == 1 else None
    )
    options = [
        "--input",
        str(tmp_path / "in.txt"),
        "--requests",
        "5",
        "--stall-after",
        "0.5",
        "--idle-timeout",
        "1",
    ]
    code, found, _ = figures(capsys, sim, *options, "--records", str(tmp_path / "r"))
    records = [json.loads(line) for line in (tmp_path / "r").read_text().splitlines()]
    assert [record["cut"] for record in records] == [True, False, False, False, False]
    assert [record["stalled"] for record in records] == [False, True, True, False, False]
    assert (code, *(found["levels"][0][name] for name in ("done", "cut", "stalled"))) == (0, 5, 1, 2)


def test_goodput_leaves_out_slow_and_failed_requests(simulator, capsys, tmp_path):
    (tmp_path / "in.txt").write_text("fine\nslow\nbad\ngood\n")
    faults = {"slow": Fault("silent_stall", seconds=1.1), "bad": 400}
    sim = simulator(tokens=2, faults=lambda request: faults.get(request.prompt))
    _, found, _ = figures(
        capsys, sim, "--input", str(tmp_path / "in.txt"), "--requests", "4", "--max-tpot", "1"
    )
    (level,) = found["levels"]
    assert (level["good_share"], level["goodput"] * level["seconds"]) == (0.5, pytest.approx(2))


def test_a_search_stops_at_what_the_endpoint_can_take(simulator, capsys):
    in_level = Counter()

    def refuse_beyond_five(request):
        in_level[len(finished)] += 1
        return 400 if in_level[len(finished)] > 5 else None

    finished = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("streamkit_engine.cli.bench.Progress.finished", staticmethod(finished.append))
        options = ["--find-rate", "--rate", "30", "--duration", "0.05", "--max-latency", "60"]
        code, found, err = figures(capsys, simulator(tokens=1, faults=refuse_beyond_five), *options)
    assert code == 0 and 95 < found["highest_rate"] <= 100
    assert f"within the targets is {found['highest_rate']:g} requests/s" in err


def test_compared_endpoints_get_the_same_requests_and_only_their_own_keys(
    simulator, capsys, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_API_KEY", "secret-first")
    monkeypatch.setenv("OTHER_KEY", "secret-other")
    first, other, keyless, refusing = simulator(), simulator(), simulator(), simulator(api_key="right")
    compared = [
        f"vllm:m@{refusing.url}",
        f"llamacpp:m@{other.url}#OTHER_KEY",
        f"vllm:m@{keyless.url.replace('//', '//user:secret-password@')}?key=secret-query",
    ]
    options = [word for each in compared for word in ("--compare", each)]
    files = ["--chart", str(tmp_path / "c.svg"), "--records", str(tmp_path / "r")]
    code, found, err = figures(capsys, first, *options, *files, "--concurrency", "1,2", "--requests", "2")
    assert code == 1 and sent(first) == sent(other) == sent(keyless) and "2 at once #4" in err
    assert [len(each["levels"]) for each in (found, *found["compared"])] == [2, 1, 2, 2]
    keys = [sim.requests[0].headers.get("authorization", "") for sim in (first, other, refusing, keyless)]
    assert keys[:3] == ["Bearer secret-first", "Bearer secret-other", ""] and "Bearer" not in keys[3]
    written = json.dumps(found) + err + (tmp_path / "c.svg").read_text() + (tmp_path / "r").read_text()
    assert "secret" not in written and f"#3  llamacpp:m at {other.url}" in written


@pytest.mark.parametrize(("limit", "batched"), [(256, range(2, 11)), (5, [0])])
def test_in_a_crowd_of_long_replies_a_sample_is_timed_closely(simulator, capsys, monkeypatch, limit, batched):
    for name, value in {"CROWD": 2, "SAMPLE": 0, "_LONG_REPLY": 60}.items():
        monkeypatch.setattr(f"streamkit_engine.bench.readers.{name}", value)
    sim = simulator(tokens=5, tokens_per_second=100)
    load = ["--concurrency", "4", "--requests", "12", "--max-tokens", str(limit), "--rpm", "1e6"]
    _, found, err = figures(capsys, sim, *load)
    (level,) = found["levels"]
    assert (level["done"], level["time_between_tokens"]["mean"] > 0) == (12, True)
    assert level["batched"] in batched and ("a sample of" in err) == bool(level["batched"])


def test_a_pool_is_one_endpoint(simulator, capsys):
    one, other = simulator(first_token_delay=0.02), simulator(first_token_delay=0.02)
    _, found, err = figures(capsys, one, "--base-url", other.url, "--requests", "8")
    assert sorted(found["levels"][0]["answered_by"].values()) == sorted(len(s.requests) for s in (one, other))
    assert "answers: " in err


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--shared-prefix 0.5", "needs --input-tokens"),
        ("--arrivals poisson", "needs --rate"),
        ("--find-rate", "needs --max-ttft"),
        ("--find-rate --max-ttft 1 --requests 5", "use --duration"),
        ("--output-tokens 5 --param max_tokens=6", "leave that out"),
        ("--compare vllm:n#UNSET_VARIABLE", "needs a key"),
    ],
)
def test_options_that_would_be_ignored_are_refused(simulator, capsys, options, complaint):
    code, _, err = command(capsys, "bench", sim := simulator(), *options.split())
    assert (code, sim.requests) == (2, []) and complaint in err


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_the_finished_levels_survive_a_signal(simulator, tmp_path, stop):
    sim = simulator(tokens=2, faults=lambda request: "silent_stall" if len(sim.requests) > 2 else None)
    bench = ["bench", "--model", "vllm:m", "--base-url", sim.url, "--concurrency", "1,2", "--requests", "2"]
    files = ["--json", tmp_path / "figures", "--records", tmp_path / "records"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "streamkit_engine", *bench, *files], **pipes) as process:
        try:
            assert any(line.startswith("1 at once: 2 of 2 done") for line in process.stderr)
        finally:
            process.send_signal(stop)
        out = process.stdout.read()
    assert [level["done"] for level in json.loads((tmp_path / "figures").read_text())["levels"]] == [2]
    assert len((tmp_path / "records").read_text().splitlines()) == 2
    assert stop == signal.SIGKILL or (process.returncode, "whole reply" in out) == (128 + stop, True)


def test_a_long_level_reports_progress_to_a_pipe(simulator, capsys, monkeypatch):
    monkeypatch.setattr("streamkit_engine.cli.bench.progress._PIPED_INTERVAL", 0.01)
    _, _, err = command(capsys, "bench", simulator(first_token_delay=0.3), "--requests", "1")
    assert "0 done, 0 failed, 1 running" in err and "\x1b" not in err
