"""A LangChain chat model as a source in the queue. Run as a script, it talks to the simulator."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial

import anyio
from langchain_core.language_models import BaseChatModel
from langchain_openai import ChatOpenAI
from openai import DefaultAsyncHttpxClient

from streamkit_engine import Chunk, Done, StreamQueue, Text, Usage, resumable
from streamkit_engine.testing import Simulator


async def chunks(model: BaseChatModel, prompt: str) -> AsyncIterator[Chunk]:
    finish_reason = None
    async with aclosing(model.astream(prompt)) as pieces:
        async for piece in pieces:
            if piece.text:
                yield Text(str(piece.text))
            if usage := piece.usage_metadata:
                yield Usage(usage["input_tokens"], usage["output_tokens"])
            finish_reason = piece.response_metadata.get("finish_reason") or finish_reason
    # A reply that was cut cleanly just ends. Without a Done, the engine knows to try again.
    if finish_reason:
        yield Done(finish_reason)


async def answer_all(base_url: str, prompts: list[str]) -> list[str]:
    async with DefaultAsyncHttpxClient() as http, StreamQueue(concurrency=8) as queue:
        model = ChatOpenAI(
            model="any",
            base_url=base_url,
            api_key="none",
            max_retries=0,
            stream_usage=True,
            http_async_client=http,
        )
        streams = [queue.enqueue(resumable(partial(chunks, model, prompt))) for prompt in prompts]
    return [stream.result().text for stream in streams]


if __name__ == "__main__":
    with Simulator(tokens=10, faults=["eof"]) as sim:
        print(*anyio.run(answer_all, f"{sim.url}/v1", ["Oslo", "Lima"]), sep="\n")
