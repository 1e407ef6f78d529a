"""`streamkit proxy` as a process."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from streamkit_engine.cli import main
from streamkit_engine.relay.accounts import Settings
from streamkit_engine.relay.proxy.destinations import Destination
from streamkit_engine.relay.proxy.server import Proxy
from streamkit_engine.resume.route import make_policy
from tests.relay.support import PATHS, chat, decoded, post, question, sse, stream, until

CHAT = PATHS["openai"]


@contextmanager
def command(*options):
    line = [sys.executable, "-m", "streamkit_engine", "proxy", "--port", "0", *options]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            name, _, url = process.stdout.readline().strip().partition("=")
            assert name == "OPENAI_BASE_URL" and url.startswith("http://127.0.0.1:")
            yield process, url.removesuffix("/v1")
        finally:
            process.kill()


def refuses_connections(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(url.rpartition(":")[2]))) != 0


@pytest.mark.skipif(os.name == "nt", reason="needs SIGTERM")
def test_it_tells_of_cuts_and_lets_running_replies_end(scripted, http):
    text, go_on = "A private answer, of more than a few words.", threading.Event()
    cut, end = stream(sse(chat(text))), sse(chat(finish="stop"), b"[DONE]")
    provider = scripted(cut, cut, stream(sse(chat(text)), go_on.wait, end))
    asked = question("openai", "A private question", model="m\x1b[2J")
    key = {"authorization": "Bearer a-private-key"}
    with command("--to", f"openai@{provider.url}", "-v") as (process, url), ThreadPoolExecutor() as threads:
        assert post(http, url + CHAT, asked, headers=key).broken
        running = threads.submit(post, http, f"{url}/whole{CHAT}", asked, headers=key)
        until(lambda: len(provider.seen) == 3)
        process.send_signal(signal.SIGTERM)
        until(lambda: refuses_connections(url))
        go_on.set()
        assert decoded("openai", running.result().body).text == text
        said = "".join(process.communicate(timeout=30))
    assert process.returncode == 0 and "private" not in said and "\x1b" not in said
    assert "(Truncated): passed on as an error" in said and "(Truncated): healed (restarted)" in said


def test_it_can_be_tried_with_no_key(http):
    with command("--to", "sim", "--deliver", "whole") as (_, url):
        assert decoded("openai", post(http, url + CHAT, question("openai", max_tokens=3)).body).done


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--to", "nonesuch"], "the presets are"),
        (["--to", "openai@localhost:1"], "http:// or https://"),
        (["--to", "azure"], "--to azure@URL"),
        (["--to", "openai@http://127.0.0.1:1#UNSET_VARIABLE"], "needs a key"),
        (["--to", "openai@http://127.0.0.1:1#HELD"], "STREAMKIT_TOKEN"),
        (["--to", "gemini@http://127.0.0.1:1?key=abc"], "STREAMKIT_TOKEN"),
        (["--to", "openai@http://127.0.0.1:1", "--to", "groq@http://127.0.0.1:1"], "the same format"),
        (["--to", "sim", "--port", "99999"], "cannot listen"),
    ],
)
def test_a_bad_setting_is_named(options, complaint, monkeypatch, capsys):
    monkeypatch.setenv("HELD", "a-held-key")
    monkeypatch.delenv("AZURE_OPENAI_ENDPOINT", raising=False)
    assert main(["proxy", "--port", "0", *options]) == 2
    assert complaint in capsys.readouterr().err


def test_beyond_loopback_it_needs_a_token():
    class Elsewhere:
        def getsockname(self):
            return "0.0.0.0", 4000

    with pytest.raises(ValueError, match="others can reach"):
        Proxy(Elsewhere(), [Destination("vllm", "http://127.0.0.1:1")], Settings(policy=make_policy()))
