"""A pydantic-ai agent as a source in the queue. Run as a script, it talks to the simulator.

A retry starts the whole agent again, tools included, so use `resumable` only if they are safe to repeat.
"""

from collections.abc import AsyncIterator
from functools import partial

import anyio
import pydantic_ai as pai
from openai import AsyncOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from streamkit_engine import Chunk, Done, StreamQueue, Text, ToolCallReady, ToolResult, Usage, resumable
from streamkit_engine.errors import Truncated
from streamkit_engine.testing import Simulator


async def chunks(agent: pai.Agent, prompt: str) -> AsyncIterator[Chunk]:
    async with agent.iter(prompt) as run:
        async for node in run:
            if agent.is_call_tools_node(node) and not _said_it_finished(node.model_response):
                raise Truncated("the reply ended before the provider said it had finished")
            if agent.is_model_request_node(node) or agent.is_call_tools_node(node):
                async with node.stream(run.ctx) as events:
                    async for event in events:
                        if chunk := _chunk(event):
                            yield chunk
        yield Usage(run.usage.input_tokens, run.usage.output_tokens)
        finish_reason = run.result.response.finish_reason
    yield Done(finish_reason)


def _said_it_finished(response: pai.ModelResponse) -> bool:
    """pydantic-ai takes a reply that was cut cleanly for a whole one, and would run its tools."""
    return bool((response.provider_details or {}).get("finish_reason"))


def _chunk(event: object) -> Chunk | None:
    match event:
        case pai.PartStartEvent(part=pai.TextPart(content=text)):
            return Text(text)
        case pai.PartDeltaEvent(delta=pai.TextPartDelta(content_delta=text)):
            return Text(text)
        case pai.FunctionToolCallEvent(part=call):
            return ToolCallReady(call.tool_call_id, call.tool_name, call.args_as_dict())
        case pai.FunctionToolResultEvent(part=pai.RetryPromptPart() as part):
            return ToolResult(part.tool_call_id, error=part.model_response())
        case pai.FunctionToolResultEvent(part=part):
            return ToolResult(part.tool_call_id, part.model_response_str())
    return None


async def weather(city: str) -> str:
    """The weather in a city."""
    return f"Rain in {city}."


async def answer_all(base_url: str, prompts: list[str]) -> list[str]:
    async with AsyncOpenAI(base_url=base_url, api_key="none", max_retries=0) as sdk:
        agent = pai.Agent(OpenAIChatModel("any", provider=OpenAIProvider(openai_client=sdk)), tools=[weather])
        async with StreamQueue(concurrency=8) as queue:
            streams = [queue.enqueue(resumable(partial(chunks, agent, prompt))) for prompt in prompts]
    return [stream.result().text for stream in streams]


if __name__ == "__main__":
    with Simulator(tokens=10, tool_steps=1, faults=["eof"]) as sim:
        print(*anyio.run(answer_all, f"{sim.url}/v1", ["Oslo", "Lima"]), sep="\n")
