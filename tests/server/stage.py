"""A model that says only what the test tells it to, and a real uvicorn to put in front of it."""

import json
import os
from collections import defaultdict
from contextlib import asynccontextmanager, nullcontext

import anyio
import httpx
import msgspec
import pytest
import uvicorn

from streamkit_engine import Chunk, Done, Error, Source, StreamState
from streamkit_engine.server.listener import listen

TOKEN = "a-made-up-token"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


def need(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")
    return found


async def until(condition):
    """The first true value of `condition()`, which may be async."""
    with anyio.fail_after(30):
        while True:
            value = condition()
            if value := await value if hasattr(value, "__await__") else value:
                return value
            await anyio.sleep(0.01)


class Puppet(Source):
    def __init__(self):
        self.sink = None
        self.messages = None
        self._ending = None

    async def run(self, sink):
        sink.begin_attempt()
        self._ended = anyio.Event()
        self.sink = sink
        await self._ended.wait()
        if isinstance(self._ending, Error):
            raise self._ending.exception()
        sink.finish(self._ending)

    async def say(self, *chunks):
        """Returns once the chunks are stored, as one entry."""
        sink = await until(lambda: self.sink and not self.sink.stopped and self.sink)
        sink.push([chunk for chunk in chunks if not isinstance(chunk, Done | Error)])
        await sink.persist()
        if isinstance(chunks[-1], Done | Error):
            self._ending = chunks[-1]
            self._ended.set()


class Puppets(defaultdict):
    """A model. Each prompt has its puppet."""

    def __init__(self):
        super().__init__(Puppet)

    def __bool__(self):
        return True

    def source(self, messages, /, **params):
        said = messages[-1]["content"]
        puppet = self[said if isinstance(said, str) else "".join(part.get("text", "") for part in said)]
        puppet.messages = messages
        return puppet


class Site(httpx.AsyncClient):
    def cut_connections(self):
        for connection in list(self.server.server_state.connections):
            connection.transport.abort()

    async def submit(self, id):
        """The id is also the prompt."""
        response = await self.post("/v1/streams", json={"id": id, "prompt": id})
        assert response.status_code == 201, response.text

    async def row(self, id, status):
        async def reached():
            row = (await self.get(f"/v1/streams/{id}")).json()
            return row["status"] == status and row

        return await until(reached)

    @asynccontextmanager
    async def events(self, id, last_id=None):
        headers = {"Last-Event-ID": last_id} if last_id else {}
        async with self.stream("GET", f"/v1/streams/{id}/events", headers=headers) as response:
            assert response.status_code == 200
            yield _events(response)


async def _events(response):
    async for line in response.aiter_lines():
        if line.startswith("id: "):
            id = line[4:]
        elif line.startswith("data: "):
            yield id, msgspec.convert(json.loads(line[6:]), Chunk)


class Reader:
    """It applies events, and comes back with the last one's id."""

    def __init__(self, site, id):
        self.site, self.id = site, id
        self.state, self.chunks, self.last_id = StreamState(), [], None

    async def take(self, count=None):
        async with self.site.events(self.id, self.last_id) as events:
            async for self.last_id, chunk in events:
                self.state.apply([chunk])
                self.chunks.append(chunk)
                if count is not None and (count := count - 1) == 0:
                    break
        return self.state


@asynccontextmanager
async def served(app, prefix="", headers=BEARER, port=0, http="auto"):
    config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none", http=http)
    server = uvicorn.Server(config)
    server.capture_signals = nullcontext
    with listen("127.0.0.1", port) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}{prefix}"
        server.config.load()
        server.lifespan = server.config.lifespan_class(server.config)
        await server.startup([listener])
        async with Site(base_url=url, headers=headers, timeout=30, trust_env=False, verify=False) as site:
            site.server, site.url = server, url
            try:
                yield site
            finally:
                site.cut_connections()
                for each in server.servers:
                    each.close()
                await until(lambda: not server.server_state.tasks)  # no reader outlives its connection
