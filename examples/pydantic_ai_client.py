"""A pydantic-ai agent whose streams are healed. Run as a script, it talks to the simulator.

Each request is healed by itself, below the agent, so a cut never makes a tool run twice.
"""

import asyncio

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from streamkit_engine.relay import async_http_client
from streamkit_engine.testing import Simulator


async def weather(city: str) -> str:
    """The weather in a city."""
    print(f"Looking up the weather in {city}.")
    return f"Rain in {city}."


async def answer_all(base_url: str, prompts: list[str]) -> list[str]:
    async with async_http_client(deliver="whole") as http:
        provider = OpenAIProvider(base_url=base_url, api_key="none", http_client=http)
        agent = Agent(OpenAIChatModel("any", provider=provider), tools=[weather])

        async def answer(prompt: str) -> str:
            async with agent.run_stream(prompt) as run:
                return await run.get_output()

        return await asyncio.gather(*map(answer, prompts))


if __name__ == "__main__":
    with Simulator(tokens=10, tool_steps=1, faults=["eof", None, "reset"]) as sim:
        print(*asyncio.run(answer_all(f"{sim.url}/v1", ["Oslo", "Lima"])), sep="\n")
