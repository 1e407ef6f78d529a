"""CPU per token through each way of using the engine, and under loads of each shape, over TLS."""

import argparse
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any

import anyio

from streamkit_engine import (
    Chunk,
    Client,
    Stream,
    StreamQueue,
    Text,
    ToolCallDelta,
    Update,
    adapters,
    resumable,
)
from streamkit_engine.testing import Reply, ToolCall

from .measure import short_warm_up, table, time_client
from .server import Server

SDKS = {"openai": adapters.from_openai, "anthropic": adapters.from_anthropic}


@dataclass(frozen=True)
class Case:
    """A load, and a client for `time_client` whose texts are those that the consumer put together."""

    consumer: str = "on_flush"
    preset: str = "openai"
    through_sdk: bool = False
    as_tool_call: bool = False
    loop: str = "asyncio"
    streams: int = 100
    tokens: int = 200
    pace: int | None = 100
    prompt_bytes: int = 0

    async def __call__(self, url: str, prompts: list[str]) -> list[str]:
        parts: list[list[str]] = [[] for _ in prompts]

        def take(id: str, chunk: Chunk) -> None:
            if type(chunk) is Text or type(chunk) is ToolCallDelta:
                parts[int(id)].append(chunk.delta)

        def on_flush(updates: list[Update]) -> None:
            for update in updates:
                for chunk in update.chunks:
                    take(update.id, chunk)

        async def read(stream: Stream) -> None:
            async for chunk in stream:
                take(stream.id, chunk)

        callbacks: dict[str, Any] = {
            "on_flush": {"on_flush": on_flush},
            "on_chunk": {"on_chunk": lambda stream, chunk: take(stream.id, chunk)},
        }
        async with AsyncExitStack() as stack:
            source = await self._sources(url, stack)
            queue = await stack.enter_async_context(StreamQueue(None, **callbacks.get(self.consumer, {})))
            readers = await stack.enter_async_context(anyio.create_task_group())
            for number, prompt in enumerate(prompts):
                stream = queue.enqueue(source(prompt), id=str(number))
                if self.consumer == "async for":
                    readers.start_soon(read, stream)
        return ["".join(each) for each in parts]

    async def _sources(self, url: str, stack: AsyncExitStack) -> Callable[[str], Any]:
        if not self.through_sdk:
            llm = await stack.enter_async_context(Client(f"{self.preset}:m", base_url=url, api_key="k"))
            return lambda prompt: llm.source(prompt, max_tokens=2 * self.tokens)
        create: Any
        if self.preset == "openai":
            from openai import AsyncOpenAI

            openai = await stack.enter_async_context(AsyncOpenAI(base_url=f"{url}/v1", api_key="k"))
            create = openai.chat.completions.create
        else:
            from anthropic import AsyncAnthropic

            create = (
                await stack.enter_async_context(AsyncAnthropic(base_url=url, api_key="k"))
            ).messages.create
        settings, adapt = {"model": "m", "max_tokens": 2 * self.tokens, "stream": True}, SDKS[self.preset]
        return lambda prompt: resumable(
            lambda: adapt(create(messages=[{"role": "user", "content": prompt}], **settings))
        )

    def arguments(self, prompt: str) -> str:
        """The simulator sends arguments eight characters to a delta."""
        return f'{{"text":"{(prompt * 8 * self.tokens)[: 8 * self.tokens - 16]}"}}'

    def reply(self, request: Any) -> Reply | str | None:
        call = (
            Reply(tool_calls=[ToolCall("write", self.arguments(request.prompt))])
            if self.as_tool_call
            else None
        )
        return short_warm_up(request) or call

    def cpu_per_token(self) -> float:
        with Server(tls=True, tokens=self.tokens, tokens_per_second=self.pace, reply=self.reply) as server:
            if self.as_tool_call:
                server.answer = self.arguments
            padding = " more" * (self.prompt_bytes // 5)
            return time_client(self, server, self.streams, self.tokens, self.loop, padding).cpu_per_token

    def unpaced(self) -> "Case":
        """Ten times the tokens, so that connecting does not hide what a token costs."""
        return replace(self, pace=None, tokens=10 * self.tokens)

    def alone(self) -> "Case":
        return replace(self, streams=1)

    def crowded(self) -> "Case | None":
        """The SDKs open at most 1,000 connections."""
        return None if self.through_sdk else replace(self, streams=10_000, tokens=75, pace=5)


INTERFACES = {
    "on_flush, OpenAI Chat, asyncio": Case(),
    "on_chunk": Case("on_chunk"),
    "async for": Case("async for"),
    "uvloop": Case(loop="uvloop"),
    "uvloop, async for": Case("async for", loop="uvloop"),
    "trio": Case(loop="trio"),
    "trio, async for": Case("async for", loop="trio"),
    "OpenAI Responses": Case(preset="openai-responses"),
    "Anthropic Messages": Case(preset="anthropic"),
    "Gemini": Case(preset="gemini"),
    "Tool arguments, OpenAI Chat": Case(as_tool_call=True),
    "Tool arguments, Responses": Case(preset="openai-responses", as_tool_call=True),
    "Tool arguments, Anthropic": Case(preset="anthropic", as_tool_call=True),
    "openai SDK objects, its cost included": Case(through_sdk=True, tokens=50),
    "anthropic SDK objects, its cost included": Case(preset="anthropic", through_sdk=True, tokens=50),
}
SHAPES = {
    "Short replies": Case(tokens=5),
    "Long prompts, 1 MB each": Case(prompt_bytes=1_000_000),
    "A long reply": Case(streams=1, tokens=500_000, pace=None),
    "A long reply, async for": Case("async for", streams=1, tokens=500_000, pace=None),
    "Long tool arguments": Case(as_tool_call=True, streams=1, tokens=500_000, pace=None),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="run the rows whose names contain this")
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()

    def sized(case: Case) -> Case:
        return shrunk(case) if args.quick else case

    def costs(case: Case) -> list[str]:
        loads = case.alone(), case, case.unpaced(), case.crowded()
        return [f"{sized(load).cpu_per_token():.1f} µs" if load else "" for load in loads]

    print("All of the client's CPU counts, handshakes too.\n")
    table(
        ["Interface", "1 stream at 100 tokens/s", "100 such streams", "100 unpaced", "10,000 at 5 tokens/s"],
        ([name, *costs(case)] for name, case in INTERFACES.items() if args.only in name),
    )
    table(
        ["Load", "Streams", "Tokens", "Tokens/s", "CPU per token", "Per stream"],
        (shape(name, sized(case)) for name, case in SHAPES.items() if args.only in name),
    )


def shrunk(case: Case) -> Case:
    return replace(
        case,
        streams=max(case.streams // 5, 1) if case.streams <= 100 else 500,
        tokens=min(case.tokens, 50_000 if case.streams <= 100 else 10),
    )


def shape(name: str, case: Case) -> list[object]:
    cost = case.cpu_per_token()
    load = f"{case.streams:,}", f"{case.tokens:,}", case.pace or "unpaced"
    return [name, *load, f"{cost:.1f} µs", f"{cost * case.tokens / 1000:,.1f} ms"]


if __name__ == "__main__":
    from benchmarks import interfaces  # under this name, the other processes can find its classes

    interfaces.main()
