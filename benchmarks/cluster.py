"""Real `streamkit worker` and `streamkit serve` processes, and a reader of their events."""

import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Self

import msgspec

from streamkit_engine import Chunk, StreamState
from streamkit_engine.workers import Job

from .redis_server import RedisServer

_TOKEN = "benchmark-token"
_decode = msgspec.json.Decoder(Chunk).decode


def prompts(count: int, prefix: str = "stream") -> dict[str, Job]:
    """Each job's id is its prompt."""
    return {id: Job([{"role": "user", "content": id}]) for id in (f"{prefix}-{n}" for n in range(count))}


class Process(subprocess.Popen[bytes]):
    name = ""
    """A worker's name, or a server's URL."""


class Cluster:
    """Every process that it starts has ended when its block has."""

    def __init__(self, redis: RedisServer, provider_url: str, folder: Path | None = None) -> None:
        self.redis = redis
        self.workers: list[Process] = []
        self._provider_url, self._folder = provider_url, folder
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._logs = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    async def _start(self, arguments: list[str], ready: str) -> tuple[Process, list[str]]:
        descriptor, path = tempfile.mkstemp(dir=self._logs)
        process = Process(
            [sys.executable, "-m", "streamkit_engine", *arguments, "--store", self.redis.url],
            stdout=descriptor,
            stderr=descriptor,
            cwd=self._folder,
            env=os.environ | {"OPENAI_API_KEY": "none", "STREAMKIT_TOKEN": _TOKEN},
        )
        os.close(descriptor)
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        while True:
            ended, lines = process.poll() is not None, Path(path).read_text().split("\n")
            if found := [line for line in lines[:-1] if line.startswith(ready)]:
                return process, found[0].split()
            if ended:
                raise RuntimeError(f"streamkit {arguments[0]} did not start: {lines}")
            await asyncio.sleep(0.02)

    async def add_worker(self, *options: str) -> Process:
        model = ["--model", "openai:m", "--base-url", self._provider_url]
        process, words = await self._start(["worker", *model, *options], "Worker ")
        process.name = words[1]
        self.workers.append(process)
        return process

    async def add_server(self) -> Process:
        process, words = await self._start(["serve", "--port", "0"], "http://")
        process.name = words[0]
        return process

    def streams_of(self, worker: Process) -> list[str]:
        return [id.decode() for id in self.redis.command("HKEYS", f"streamkit:owned:{worker.name}")]

    def tracebacks(self) -> list[str]:
        return [text for path in self._logs.iterdir() if "Traceback" in (text := path.read_text())]


def http_session() -> Any:
    import aiohttp

    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        headers={"Authorization": f"Bearer {_TOKEN}"},
    )


class Reader:
    """It keeps what a browser's `EventSource` would: the events so far, and the last one's id."""

    def __init__(self, id: str) -> None:
        self.id = id
        self.state = StreamState()
        self.connections = self.events = 0
        self._last_id = ""

    @property
    def ended(self) -> bool:
        return bool(self.state.done or self.state.error)

    async def connect(self, session: Any, url: str) -> None:
        self.connections += 1
        headers, rest = {"Last-Event-ID": self._last_id} if self._last_id else {}, b""
        async with session.get(f"{url}/v1/streams/{self.id}/events", headers=headers) as response:
            response.raise_for_status()
            async for data in response.content.iter_any():
                *events, rest = (rest + data).split(b"\n\n")
                for event in events:
                    fields = dict(line.partition(b": ")[::2] for line in event.split(b"\n"))
                    if b"data" in fields:
                        self.state.apply([_decode(fields[b"data"])])
                        self._last_id = fields[b"id"].decode()
                        self.events += 1
