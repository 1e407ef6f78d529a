"""Our proxy and its rivals, each in a process of its own and bound to loopback.

Each rival needs a virtual environment of its own, since their requirements clash with ours:

    python -m venv smg && smg/bin/pip install smg
    python -m venv litellm && litellm/bin/pip install "litellm[proxy]"

Name their programs in the variables SMG and LITELLM. A rival that is not named is left out.
"""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

KEY = f"sk-{secrets.token_hex(32)}"
"""What callers send. LiteLLM's proxy needs a strong key, and the others pass it on to the simulator."""
_SETTINGS = {
    "LITELLM_MASTER_KEY": KEY,
    "HF_HUB_OFFLINE": "1",
    "LITELLM_TELEMETRY_DISABLED": "true",
    **{
        f"LITELLM_LOCAL_{name}": "True"
        for name in (
            "MODEL_COST_MAP",
            "ANTHROPIC_BETA_HEADERS",
            "BLOG_POSTS",
            "POLICY_TEMPLATES",
            "AUTOROUTER_PRESETS",
        )
    },
}


class Gateway(NamedTuple):
    port: int
    process: psutil.Process

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def cpu_time(self) -> float:
        """Of all its threads and processes."""
        times = [each.cpu_times() for each in (self.process, *self.process.children(recursive=True))]
        return float(sum(each.user + each.system for each in times))

    def megabytes(self) -> float:
        return float(
            sum(each.memory_info().rss for each in (self.process, *self.process.children(True))) / 1e6
        )


def is_installed(rival: str) -> bool:
    if rival.upper() not in os.environ:
        print(f"{rival} is left out: {rival.upper()} is not set. See benchmarks/gateways.py.\n")
    return rival.upper() in os.environ


def version(rival: str) -> str:
    python = Path(os.environ[rival.upper()]).with_name("python")
    code = f"import importlib.metadata as m; print(m.version({rival!r}))"
    return f"{rival} {subprocess.check_output([python, '-c', code], text=True).strip()}"


@contextmanager
def streamkit(*options: str) -> Iterator[Gateway]:
    port = _free_port()
    with _running(
        [sys.executable, "-m", "streamkit_engine", "proxy", "--port", str(port), *options], port
    ) as it:
        yield it


@contextmanager
def smg(upstream: str, *options: str) -> Iterator[Gateway]:
    port = _free_port()
    command = [os.environ["SMG"], "launch", "--backend", "openai", "--worker-urls", upstream]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(_free_port())]
    command += ["--policy", "round_robin", "--disable-health-check", "--disable-circuit-breaker"]
    command += ["--disable-tokenizer-autoload", "--history-backend", "none", "--log-level", "error"]
    with _running([*command, *options], port) as gateway:
        yield gateway


@contextmanager
def litellm(upstream: str, **router: Any) -> Iterator[Gateway]:
    """It has a second deployment, `spare`, for `router` to name as a fallback."""
    params = {"model": "openai/m", "api_base": f"{upstream}/v1", "api_key": "k"}
    models = [{"model_name": name, "litellm_params": params} for name in ("m", "spare")]
    with tempfile.TemporaryDirectory() as folder:
        port, config = _free_port(), Path(folder, "config.yaml")
        config.write_text(json.dumps({"model_list": models, "router_settings": router}))
        command = [os.environ["LITELLM"], "--config", str(config), "--host", "127.0.0.1", "--port", str(port)]
        with _running(command, port) as gateway:
            yield gateway


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def _running(command: Sequence[str], port: int) -> Iterator[Gateway]:
    if threading.current_thread() is threading.main_thread():
        signal.signal(
            signal.SIGTERM, signal.default_int_handler
        )  # or the gateway would outlive the benchmark
    environment = {name: value for name, value in os.environ.items() if name != "STREAMKIT_TOKEN"} | _SETTINGS
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True) as process,
    ):
        try:
            gateway, deadline = Gateway(port, psutil.Process(process.pid)), time.monotonic() + 120
            while not _answers(gateway.url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} did not start:\n{log.read().decode()[-2000:]}")
                time.sleep(0.2)
            yield gateway
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _answers(url: str) -> bool:
    """A gateway may listen before it knows of its upstream, so only an answer shows that it is ready."""
    body = json.dumps({"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "warm-up"}]})
    headers = {"content-type": "application/json", "authorization": f"Bearer {KEY}"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", body.encode(), headers)
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10).close()
    except OSError:
        return False
    return True
