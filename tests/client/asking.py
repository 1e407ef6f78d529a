from tenacity import wait_none

from streamkit_engine import Client, Retry
from tests.scripts import finished

QUICKLY = Retry(wait=wait_none(), max_retry_after=0.01)
FORMATS = ["openai", "openai-responses", "anthropic", "gemini"]


def client(sim, preset="openai", **options):
    return Client(f"{preset}:m", **{"base_url": sim.url, "retry": QUICKLY, **options})


async def ask(sim, preset="openai", params=None, prompt="hi", **options):
    async with client(sim, preset, **options) as llm:
        return await finished(llm.source(prompt, **params or {}))
