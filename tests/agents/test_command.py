import argparse
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from streamkit_engine import ConfigError
from streamkit_engine.cli.tools import add_tools_argument, with_tools
from tests.agents.support import Script, calling, client

ROOT = Path(__file__).parents[2]


def command(sim, *options):
    return [
        sys.executable,
        "-P",
        "-m",
        "streamkit_engine",
        "chat",
        "--model",
        "vllm:any",
        "--base-url",
        sim.url,
        *options,
    ]


def chat(sim, folder, text, *options):
    return subprocess.run(
        command(sim, *options), input=text, cwd=folder, capture_output=True, encoding="utf-8"
    )


def test_piped_turns_print_only_what_stands_and_are_kept(simulator, tmp_path):
    sim = simulator(tokens=12, faults=["different_retry"])
    options = ["--history", "chat.json", "--resume", "restart"]
    ended = chat(sim, tmp_path, "\ufeffone\r\n\r\ntwo\r\n", *options)
    assert (ended.returncode, ended.stdout) == (0, f"{sim.answer('one')}\n{sim.answer('two')}\n")
    chat(sim, tmp_path, "three", *options)
    assert [message["content"] for message in sim.requests[-1].body["messages"][::2]] == [
        "one",
        "two",
        "three",
    ]


def test_approvals_are_read_from_the_input_and_default_to_no(simulator, tmp_path):
    shutil.copy(ROOT / "examples" / "tools.py", tmp_path / "mine.py")
    sim = simulator(reply=lambda request: "ok \x1b[2J" if request.step else None, tool_steps=1)
    ended = chat(sim, tmp_path, "one\ny\ntwo\nthree\n", "--tools", "mine:save_note")
    assert (tmp_path / "notes.txt").read_text() == "one/0\n"
    assert ended.stdout == "ok \u241b[2J\n" * 3
    assert 'Run save_note({"text":"three/0"})?' in ended.stderr


def test_an_mcp_servers_tool_asks_for_approval(simulator, tmp_path):
    pytest.importorskip("mcp")
    shop = shlex.join([sys.executable, str(ROOT / "tests/agents/mcp_shop.py")])
    sim = simulator(reply=Script(calling("shop_order", items=[{"size": "S", "count": 2}]), "Done."))
    ended = chat(sim, tmp_path, "one\nn\ntwo\ny\n", "--mcp", shop, "--mcp-approval", "shop.order,hang")
    assert (ended.returncode, ended.stdout) == (0, "Done.\nDone.\n")
    assert (tmp_path / "acts").read_text() == "order\n"
    for line in "shop_order -> The user denied", "shop_order: packing", 'shop_order -> "ordered 2"':
        assert line in ended.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--mcp-approval pay --mcp a", "must follow the --mcp"),
        ("--mcp a --mcp-approval pay --mcp b", "nobody can approve .*: the MCP server a\\."),
        ("--mcp a --mcp-env secret", "--mcp-env takes the name of an environment variable that is set$"),
        ("--mcp a --mcp-token PATH", "only a URL takes"),
        ("--mcp http://127.0.0.1:1 --mcp-env PATH", "only a command takes"),
        ("--mcp 'KEY=1 a'", "cannot set variables"),
        ("--mcp ws://127.0.0.1:1", "must begin with http"),
        ("--mcp ''", "a URL or a command"),
    ],
)
def test_bad_mcp_options_name_their_cause(simulator, options, cause):
    parser = argparse.ArgumentParser(exit_on_error=False)
    add_tools_argument(parser)
    with pytest.raises((ConfigError, argparse.ArgumentError), match=cause):
        with_tools(client(simulator()), parser.parse_args(shlex.split(options)), can_approve=False)


def test_a_failed_turn_is_reported_and_the_next_is_tried(simulator, tmp_path):
    sim = simulator(reply=Script("Fine."), faults=lambda request: 400 if request.prompt == "one" else None)
    ended = chat(sim, tmp_path, "one\ntwo\n")
    assert (ended.returncode, ended.stdout) == (1, "Fine.\n")
    assert "HTTP 400" in ended.stderr


def test_a_history_file_that_is_something_else_is_left_alone(simulator, tmp_path):
    (tmp_path / "notes").write_text("mine")
    ended = chat(simulator(), tmp_path, "one\n", "--history", "notes")
    assert (ended.returncode, (tmp_path / "notes").read_text()) == (2, "mine")


@contextmanager
def terminal(sim, folder, *options):
    """Gives the process, and a function that types and then waits for some text on the screen."""
    if sys.platform == "win32":
        pytest.skip("needs a pseudo-terminal")
    ours, theirs = os.openpty()

    def type(keys, *, until):
        os.write(ours, keys)
        screen = b""
        while until not in screen:
            assert select.select([ours], [], [], 30)[0], screen
            screen += os.read(ours, 65536)

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    environment = os.environ | {"TERM": "xterm"}
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    with subprocess.Popen(
        command(sim, *options), cwd=folder, env=environment, preexec_fn=heed_ctrl_c, **streams
    ) as process:
        try:
            type(b"", until=b"> ")
            yield process, type
            os.write(ours, b"/exit\n")
            assert process.wait(30) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_ctrl_c_ends_the_turn_and_not_the_chat(simulator, tmp_path):
    replies = {"one": "alpha beta gamma delta", "two": "**omega**"}
    sim = simulator(
        reply=lambda r: replies[r.prompt], faults=lambda r: "stall" if r.prompt == "one" else None
    )
    with terminal(sim, tmp_path) as (process, type):
        type(b"one\n", until=b"beta")
        process.send_signal(signal.SIGINT)
        type(b"", until=b"> ")
        type(b"two\n", until=b"> ")
    assert [message["content"] for message in sim.requests[-1].body["messages"]] == [
        "one",
        "alpha beta",
        "two",
    ]


def test_a_yes_typed_before_the_question_approves_nothing(simulator, tmp_path):
    shutil.copy(ROOT / "examples" / "tools.py", tmp_path / "mine.py")
    sim = simulator(reply=Script(None, "omega"), tool_steps=1)
    with terminal(sim, tmp_path, "--tools", "mine:save_note") as (_, type):
        type(b"one\ny\n", until=b"[y/N]")
        type(b"n\n", until=b"omega")
    assert not (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("examples.tools", "takes MODULE:NAME"),
        ("no_such_module:x", "cannot import no_such_module"),
        ("examples/tools.py:nope", "has no 'nope'"),
        ("examples.tools:__doc__", "must be a function"),
        ("examples.tools:TOOLS", "nobody can approve .* save_note"),
    ],
)
def test_bad_tools_options_name_their_cause(simulator, monkeypatch, spec, cause):
    monkeypatch.chdir(ROOT)
    parser, llm = argparse.ArgumentParser(), client(simulator())
    add_tools_argument(parser)
    assert with_tools(llm, parser.parse_args([])) is llm
    with pytest.raises(ConfigError, match=cause):
        with_tools(llm, parser.parse_args(["--tools", spec]), can_approve=False)
