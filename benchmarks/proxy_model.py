"""An unchanged openai program, live through our proxy, against a real llama.cpp server whose answers are cut.

The text, and the thinking if the model thinks, must equal the uncut ones. Thinking that ends at the token
limit may run a little longer: llama.cpp merges its blank tokens into the next delta, and we count deltas.
"""

import argparse
import asyncio

from openai import AsyncOpenAI, OpenAIError

from . import gateways
from .measure import table
from .real_model import PARAMS, PROMPTS, CuttingProxy

CUT_AFTER = 4, 20, 45  # deltas


async def ask(sdk: AsyncOpenAI, prompt: str) -> tuple[str, str] | None:
    thinking = text = ""
    try:
        messages = [{"role": "user", "content": prompt}]
        async for chunk in await sdk.chat.completions.create(
            model="m", messages=messages, stream=True, **PARAMS
        ):
            for choice in chunk.choices:
                thinking += getattr(choice.delta, "reasoning_content", None) or ""
                text += choice.delta.content or ""
    except OpenAIError:
        return None
    return thinking, text


def is_the_same(answer: tuple[str, str] | None, uncut: tuple[str, str] | None) -> bool:
    return bool(answer and uncut and answer[1] == uncut[1] and answer[0].startswith(uncut[0]))


async def trials(url: str, prompts: list[str]) -> bool:
    cutter = CuttingProxy(url)
    server, cut_url = await cutter.start()
    rows = []
    proxy = gateways.streamkit("--to", f"llamacpp@{cut_url}")
    gateway = await asyncio.to_thread(proxy.__enter__)  # it sends a request, which this loop must pass on
    try:
        async with AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as sdk:
            uncut = [await ask(sdk, prompt) for prompt in prompts]
            for after in CUT_AFTER:
                cutter.cuts, answers = 0, []
                for prompt in prompts:
                    cutter.cut_after = after
                    answers.append(await ask(sdk, prompt))
                same = sum(map(is_the_same, answers, uncut))
                rows.append([after, len(prompts), cutter.cuts, same, answers.count(None)])
    finally:
        proxy.__exit__(None, None, None)
        server.close()
    table(["Cut after delta", "Answers", "Cuts", "Equal to the uncut one", "Errors"], rows)
    return all(same == answers for _, answers, _, same, _ in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8080/v1")
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    if not asyncio.run(trials(args.url, PROMPTS[:2] if args.quick else PROMPTS)):
        raise SystemExit("an answer differed from the uncut one")


if __name__ == "__main__":
    main()
