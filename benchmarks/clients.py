"""Each client under comparison, written as its users would write it for speed.

Each is `async def client(url, prompts) -> texts`, and runs all the prompts at once.
"""

import asyncio
import os
import ssl
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

Texts = list[str]


def messages(prompt: str) -> Any:
    return [{"role": "user", "content": prompt}]


async def _gather(one: Callable[[str], Awaitable[str]], prompts: list[str]) -> Texts:
    return await asyncio.gather(*map(one, prompts))


async def streamkit(url: str, prompts: list[str]) -> Texts:
    """Default retries and timeouts. The texts are built from `on_flush`, as a live consumer's would be."""
    from streamkit_engine import Client, Rewind, StreamQueue, Text, Update

    parts: dict[str, list[str]] = {prompt: [] for prompt in prompts}

    def show(updates: list[Update]) -> None:
        for update in updates:
            for chunk in update.chunks:
                if type(chunk) is Text:
                    parts[update.id].append(chunk.delta)
                elif type(chunk) is Rewind:
                    parts[update.id] = [chunk.text]

    async with (
        Client("openai:m", base_url=url, api_key="k") as llm,
        StreamQueue(None, on_flush=show) as queue,
    ):
        for prompt in prompts:
            queue.enqueue(llm.source(prompt), id=prompt)
    return ["".join(parts[prompt]) for prompt in prompts]


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice]


_decode = msgspec.json.Decoder(_Event).decode


def aiohttp_session() -> Any:
    import aiohttp

    context = ssl.create_default_context(cafile=os.environ["SSL_CERT_FILE"])
    connector = aiohttp.TCPConnector(limit=0, ssl=context)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())


async def aiohttp_read(session: Any, url: str, prompt: str, on_text: Callable[[str], object]) -> None:
    body = {"model": "m", "messages": messages(prompt), "stream": True}
    rest = b""
    async with session.post(f"{url}/v1/chat/completions", json=body) as response:
        async for data in response.content.iter_any():
            *events, rest = (rest + data).split(b"\n\n")
            for event in events:
                if event != b"data: [DONE]":
                    for choice in _decode(event[6:]).choices:
                        if choice.delta.content:
                            on_text(choice.delta.content)


async def aiohttp_text(session: Any, url: str, prompt: str) -> str:
    parts: list[str] = []
    await aiohttp_read(session, url, prompt, parts.append)
    return "".join(parts)


async def aiohttp(url: str, prompts: list[str]) -> Texts:
    """The tightest loop that we know of: no retries, no timeouts, and no check that a reply is whole."""
    async with aiohttp_session() as session:
        return await _gather(lambda prompt: aiohttp_text(session, url, prompt), prompts)


async def chat_text(reply: Any) -> str:
    parts = [choice.delta.content or "" async for chunk in await reply for choice in chunk.choices]
    return "".join(parts)


async def openai(url: str, prompts: list[str]) -> Texts:
    from openai import AsyncOpenAI

    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="k", timeout=600) as sdk:
        create = sdk.chat.completions.create
        return await _gather(
            lambda p: chat_text(create(model="m", messages=messages(p), stream=True)), prompts
        )


async def litellm(url: str, prompts: list[str]) -> Texts:
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    from litellm import acompletion

    settings = {"model": "openai/m", "api_base": f"{url}/v1", "api_key": "k", "stream": True}
    return await _gather(lambda p: chat_text(acompletion(messages=messages(p), **settings)), prompts)


def pydantic_agent(url: str) -> Any:
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return Agent(OpenAIChatModel("m", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="k")))


async def pydantic_text(agent: Any, prompt: str) -> str:
    async with agent.run_stream(prompt) as run:
        return "".join([delta async for delta in run.stream_text(delta=True, debounce_by=None)])


async def pydantic_ai(url: str, prompts: list[str]) -> Texts:
    agent = pydantic_agent(url)
    return await _gather(lambda prompt: pydantic_text(agent, prompt), prompts)
