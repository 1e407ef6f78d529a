"""A LangChain chat model whose streams are healed. Run as a script, it talks to the simulator.

By itself, LangChain takes a reply that was cut cleanly for a whole one.
"""

import asyncio

from langchain_openai import ChatOpenAI

from streamkit_engine.relay import async_http_client
from streamkit_engine.testing import Simulator


async def answer_all(base_url: str, prompts: list[str]) -> list[str]:
    async with async_http_client(deliver="whole") as http:
        # For `invoke` and `stream`, also pass http_client=http_client().
        model = ChatOpenAI(model="any", base_url=base_url, api_key="none", http_async_client=http)

        async def answer(prompt: str) -> str:
            return "".join([piece.text async for piece in model.astream(prompt)])

        return await asyncio.gather(*map(answer, prompts))


if __name__ == "__main__":
    with Simulator(tokens=10, faults=["eof"]) as sim:
        print(*asyncio.run(answer_all(f"{sim.url}/v1", ["Oslo", "Lima"])), sep="\n")
