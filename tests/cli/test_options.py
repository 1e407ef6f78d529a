"""What the subcommands share."""

import gc
import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from streamkit_engine.cli import main
from tests.client.stub import chat_event, sse, stub


@pytest.fixture
def run(simulator, monkeypatch, tmp_path, capfd):
    """Runs a row on a gateway that has only the model `spare`. `run.usual` is at the preset's address."""

    def run(*options):
        model = ["--model", "openai:gone", "--base-url", run.gateway.url]
        return main(["run", str(tmp_path / "in.txt"), *model, *options]), capfd.readouterr().err

    (tmp_path / "in.txt").write_text("Hello\n")
    run.gateway, run.usual = simulator(models=["spare"]), simulator()
    monkeypatch.setenv("OPENAI_BASE_URL", run.usual.url)
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-first-key")
    monkeypatch.setenv("SPARE_KEY", "made-up-spare-key")
    monkeypatch.setenv("EMPTY_KEY", "")
    return run


def test_a_fallback_with_its_own_key_stays_at_the_same_address(run):
    assert run("--fallback", "openai:spare#SPARE_KEY")[0] == 0
    assert run.usual.requests == []
    assert run.gateway.requests[-1].headers["authorization"] == "Bearer made-up-spare-key"


@pytest.mark.parametrize("variable", ["EMPTY_KEY", "sk-pasted-key", "gsk_pasted_key"])
def test_a_fallback_whose_key_is_missing_is_refused_and_a_pasted_key_is_not_shown(run, variable):
    code, err = run("--fallback", f"openai:spare@{run.usual.url}#{variable}")
    assert (code, run.gateway.requests) == (2, [])
    assert "openai:spare needs a key" in err and "pasted" not in err


def test_the_bare_command_lists_the_subcommands(capsys):
    assert main([]) == 2
    assert "doctor" in capsys.readouterr().err


def test_the_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"streamkit {version('streamkit-engine')}\n"


def spawn(sim, name, *arguments, **options):
    command = [sys.executable, "-m", "streamkit_engine", name, "--model", "vllm:m", "--base-url", sim.url]
    return subprocess.run([*command, *arguments], input=b"Hello\n", stderr=subprocess.PIPE, **options)


@pytest.mark.parametrize("name", ["chat", "doctor"])
def test_a_closed_pipe_ends_a_command_quietly(simulator, name):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        ended = spawn(simulator(), name, stdout=pipe)
    assert (ended.returncode, ended.stderr) == (141, b"")


def test_a_pipe_gets_utf_8_whatever_the_locale(simulator):
    sim = simulator(reply=lambda request: "日本")
    ended = spawn(sim, "chat", stdout=subprocess.PIPE, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert (ended.returncode, ended.stdout.decode().strip()) == (0, "日本")


def test_chat_sends_its_params(simulator):
    sim = simulator()
    ended = spawn(sim, "chat", "--max-tokens", "9", "--param", "temperature=0", "--param", 'stop=["x"]')
    assert ended.returncode == 0
    assert sim.requests[0].body.items() >= {"max_tokens": 9, "temperature": 0, "stop": ["x"]}.items()


@pytest.mark.parametrize(
    "command", [["run", "in.txt"], ["serve", "--port", "0"], ["worker", "--sources", "a:b"]]
)
def test_a_command_that_calls_no_model_refuses_the_options_for_one(redis_url, capsys, command):
    for option in (
        *("--base-url http://127.0.0.1:1", "--http2", "--resume auto", "--max-attempts 2"),
        *("--idle-timeout 1", "--first-chunk-timeout 1", "--rpm 1", "--tpm 1", "--hedge 1"),
        *("--fallback sim:fast", "--tools a:b", "--max-steps 20", "--no-http2", "--finish-reason a=stop"),
    ):
        assert main([*command, "--store", redis_url, *option.split()]) == 2
        assert f"{option.split()[0]} would have no effect" in capsys.readouterr().err


def test_max_steps_without_tools_is_refused(run):
    code, err = run("--max-steps", "3")
    assert (code, run.gateway.requests) == (2, []) and "--max-steps needs --tools" in err


@pytest.mark.parametrize("command", [["run", "in.txt"], ["serve"], ["bench"], ["worker", "--store", "any"]])
def test_a_command_runs_with_fewer_garbage_collections(monkeypatch, command):
    before, during = gc.get_threshold(), []
    monkeypatch.setattr(
        f"streamkit_engine.cli.{command[0]}.main", lambda _: during.extend(gc.get_threshold()) or 0
    )
    assert main([*command, "--model", "vllm:m", "--base-url", "http://127.0.0.1:1"]) == 0
    assert during[0] > before[0] and gc.get_threshold() == before


def test_a_finish_reason_can_be_given_a_meaning_for_a_fallback_too(run):
    with stub(lambda _: (200, sse(chat_event("finito", content="a")))) as server:
        fallback = ["--fallback", f"vllm:m@{server.url}"]
        assert run(*fallback)[0] != 0
        assert run(*fallback, "--finish-reason", "finito=stop")[0] == 0
    with pytest.raises(SystemExit, match="2"):
        run("--finish-reason", "finito=fine")
