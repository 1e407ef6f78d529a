import json
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

from streamkit_engine.cli import main
from streamkit_engine.testing import Simulator

NOWHERE = "http://127.0.0.1:9"


@dataclass
class Ended:
    code: int
    out: str
    err: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


class Folder:
    """A user in a folder of their own, with a simulated provider."""

    def __init__(self, capfd, serving):
        self._capfd, self._serving = capfd, serving
        self.processes = []
        self.sim = None

    def serve(self, elsewhere=False, **options):
        """A provider in place of the last one, at the same address unless `elsewhere`."""
        if not elsewhere and self.sim:
            options.setdefault("port", int(self.sim.url.rpartition(":")[2]))
            self._serving.close()
        self.sim = self._serving.enter_context(Simulator(**{"tokens": 8, **options}))
        return self.sim

    def write(self, rows, name="in.jsonl"):
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def read(self, name="out.jsonl"):
        return [json.loads(line) for line in Path(name).read_text().splitlines()]

    def asked(self):
        requests = [request for request in self.sim.requests if "x-streamkit-probe" not in request.headers]
        return sorted(request.prompt or "refused unread" for request in requests)

    def command(self, *arguments):
        code = main(arguments)
        return Ended(code, *self._capfd.readouterr())

    def _arguments(self, options, input, output):
        model = [] if "--model" in options else ["--model", "openai:any"]
        model += [] if "--base-url" in options else ["--base-url", self.sim.url if self.sim else NOWHERE]
        return ["run", input, *(["-o", output] if output else []), *model, *options]

    def run(self, *options, input="in.jsonl", output="out.jsonl"):
        return self.command(*self._arguments(options, input, output))

    def spawn(self, *arguments, **popen):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE, "text": True}
        process = subprocess.Popen([sys.executable, "-m", "streamkit_engine", *arguments], **pipes | popen)
        self.processes.append(process)
        return process

    def start(self, *options, input="in.jsonl", output="out.jsonl", **popen):
        return self.spawn(*self._arguments(options, input, output), **popen)

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def status(self, *arguments):
        ended = self.command("status", *(arguments or ["out.jsonl"]), "--json")
        return json.loads(ended.out) if ended.code == 0 else {"counts": {}}


@pytest.fixture
def here(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key-0123456789")
    monkeypatch.setattr(sys, "path", sys.path[:])
    (scratch := tmp_path.with_name(f"{tmp_path.name}-tmp")).mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    with ExitStack() as serving:
        folder = Folder(capfd, serving)
        yield folder
        for process in folder.processes:
            with process:
                process.kill()
