"""A redis-server of our own on a free loopback port, for tests and benchmarks."""

import shutil
import socket
import subprocess
import time
from pathlib import Path
from typing import Any, Self

PROGRAMS = ("redis-server", "valkey-server")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class RedisServer:
    """With `durable`, it keeps an append-only file. Without, it comes back as of its last SAVE, or empty."""

    def __init__(self, folder: Path, *, durable: bool = False) -> None:
        self.durable = durable
        self._folder = folder

    def __enter__(self) -> Self:
        self._folder.mkdir(exist_ok=True)
        for tries_left in (2, 1, 0):  # another process may take the port first
            self.port = free_port()
            try:
                self.start()
                break
            except RuntimeError:
                if not tries_left:
                    raise
        self.url = f"redis://127.0.0.1:{self.port}"
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.kill()

    def start(self) -> None:
        import redis

        program = next(filter(shutil.which, PROGRAMS), PROGRAMS[0])
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--logfile", "log"]
        options += ["--dir", str(self._folder), "--appendonly", "yes" if self.durable else "no"]
        self.process = subprocess.Popen([program, *options])
        log = self._folder / "log"
        while self.process.poll() is None:
            # Its log shows that the port is ours, before anything is sent there.
            lines = log.read_text().splitlines() if log.exists() else []
            if any(line.startswith(f"{self.process.pid}:") and "Ready to accept" in line for line in lines):
                self._client = redis.Redis("127.0.0.1", self.port)
                return
            time.sleep(0.005)
        raise RuntimeError(f"{program} did not start:\n{log.read_text()}")

    def kill(self) -> None:
        self._client.close()
        self.process.kill()
        self.process.wait()

    def command(self, *words: object) -> Any:
        return self._client.execute_command(*words)
