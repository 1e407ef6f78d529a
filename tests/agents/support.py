"""Scripted models, and a journal that can be cut off at any write as a crash would cut it."""

import anyio
import msgspec
from tenacity import wait_none

from streamkit_engine import Client, Retry, StreamState, open_stream
from streamkit_engine.queue.journal import Entry
from streamkit_engine.testing import Reply, ToolCall

FORMATS = ["openai", "openai-responses", "anthropic", "gemini"]


def client(sim, preset="openai", **options):
    return Client(f"{preset}:any", base_url=sim.url, api_key="none", retry=Retry(wait=wait_none()), **options)


def calling(name, id=None, text="", **args):
    return Reply(text, tool_calls=[ToolCall(name, args, id)])


class Script:
    """A simulator's `reply`: one reply a step, and a record of what the model was sent."""

    def __init__(self, *replies):
        self.replies = replies
        self.requests = []

    def __call__(self, request):
        self.requests.append(request)
        return self.replies[request.step]

    @property
    def results(self):
        return self.requests[-1].tool_results

    @property
    def steps(self):
        return [request.step for request in self.requests]


async def run(source, **options):
    """The stream at its end. A live consumer must hold the same, and its chunks are in `.seen`."""
    seen = []
    async with open_stream(source, on_chunk=lambda stream, chunk: seen.append(chunk), **options) as stream:
        await stream.wait()
    assert StreamState(seen).replay() == stream.state.replay()
    stream.seen = seen
    return stream


async def until(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.005)


class Tape:
    """The journal of one stream. `Tape(tape.entries[:n])` is what a crash after n writes leaves."""

    def __init__(self, entries=()):
        self.entries = list(entries)

    async def claim(self, claims):
        if not self.entries:
            return [None]
        chunks = StreamState(chunk for entry in self.entries for chunk in entry.chunks).replay()
        memo = {key: value for entry in self.entries for key, value in (entry.memo or {}).items()}
        return [msgspec.structs.replace(self.entries[-1], chunks=chunks, memo=memo)]

    async def write(self, entries):
        self.entries += msgspec.json.decode(msgspec.json.encode(entries), type=list[Entry])
        return []
