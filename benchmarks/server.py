"""The simulator in a process of its own, so that its CPU time is not counted as the client's."""

import contextlib
import gc
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Self

from streamkit_engine.testing import RecordedRequest, Simulator, Statistics
from streamkit_engine.testing.connections import Disruption
from streamkit_engine.testing.provider import Outage


class Server:
    """`with Server(tls=True, tokens=200, tokens_per_second=50) as server:`

    Takes the simulator's options, which must pickle. `record` is off unless asked for.
    With `tls`, clients must trust `server.ca_file`. `http2=True` implies `tls`.
    """

    url: str

    def __init__(self, *, tls: bool = False, profile: str = "fast", **options: Any) -> None:
        self.ca_file: str | None = None
        self._tls = tls or options.get("http2", False)
        self._options = {"name": profile, "record": False, **options}
        self.answer = Simulator.profile(**self._options).answer
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        raise_descriptor_limit()
        with contextlib.ExitStack() as stack:
            if self._tls:
                self._make_certificates(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.server"],
                cwd=Path(__file__).parents[1],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for the benchmark, which then ends the server
            )
            stack.enter_context(self._process)
            stack.callback(self._process.kill)
            self.url = self._ask(self._options)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def requests(self) -> list[RecordedRequest]:
        requests: list[RecordedRequest] = self._ask(("requests",))
        return requests

    def statistics(self) -> Statistics:
        statistics: Statistics = self._ask(("statistics",))
        return statistics

    def outage(self, seconds: float, how: Outage = "503") -> None:
        self._ask(("outage", seconds, how))

    def disrupt(self, how: Disruption, connection: int | None = None, seconds: float | None = None) -> None:
        self._ask(("disrupt", how, connection, seconds))

    def cpu_time(self) -> float:
        """Seconds of CPU that the server has used, to tell whether it was the bottleneck."""
        return float(self._ask(("cpu_time",)))

    def _make_certificates(self, folder: Path) -> None:
        import trustme

        authority = trustme.CA()
        self.ca_file = str(folder / "ca.pem")
        self._options["cert_file"] = cert_file = str(folder / "server.pem")
        authority.cert_pem.write_to_path(self.ca_file)
        authority.issue_cert("127.0.0.1", "localhost").private_key_and_cert_chain_pem.write_to_path(cert_file)

    def _ask(self, question: object) -> Any:
        """Over pipes, which need no certificate and do not queue behind the clients' connections."""
        assert self._process.stdin and self._process.stdout
        with self._lock:
            try:
                self._process.stdin.write(pickle.dumps(question))
                self._process.stdin.flush()
                answer = pickle.load(self._process.stdout)
            except (EOFError, BrokenPipeError):
                raise RuntimeError("the simulator's process has ended; its error is printed above") from None
        if isinstance(answer, Exception):
            raise answer
        return answer


def raise_descriptor_limit() -> None:
    """For this process and the ones it starts."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 65536 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _serve() -> None:
    """Answer the parent until its pipe closes, which happens however it dies."""
    questions, answers = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    options = pickle.load(questions)
    with contextlib.suppress(ImportError):
        import uvloop

        options["loop_factory"] = uvloop.new_event_loop
    gc.freeze()
    gc.set_threshold(200_000, 50, 100)  # a collection over thousands of streams would upset the pacing
    with Simulator.profile(**options) as simulator, contextlib.suppress(EOFError, BrokenPipeError):
        methods: dict[str, Any] = {
            "requests": lambda: simulator.requests,
            "statistics": simulator.statistics,
            "outage": simulator.outage,
            "disrupt": simulator.disrupt,
            "cpu_time": time.process_time,
        }
        answer: object = simulator.url
        while True:
            pickle.dump(answer, answers)
            answers.flush()
            name, *arguments = pickle.load(questions)
            try:
                answer = methods[name](*arguments)
            except ValueError as error:
                answer = error


if __name__ == "__main__":
    _serve()
